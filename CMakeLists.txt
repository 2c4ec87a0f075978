cmake_minimum_required(VERSION 3.21)
project(tenuto LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE
  csrc/module.cpp
  csrc/file_watch.cpp
  csrc/sampling.cpp
  csrc/bridge/accelerator.cpp
  csrc/bridge/attention.cpp
  csrc/bridge/buffers.cpp
  csrc/bridge/ggml.cpp
  csrc/bridge/graphs.cpp
  csrc/bridge/pager.cpp
  csrc/bridge/products.cpp
  csrc/bridge/recurrent.cpp
  csrc/bridge/rows.cpp
  csrc/bridge/trail.cpp
  csrc/kernels/codebooks.cpp
  csrc/kernels/dispatch.cpp
  csrc/kernels/layout.cpp
  csrc/kernels/products.cpp
  csrc/kernels/team.cpp
  csrc/kernels/topology.cpp)

add_library(conventions INTERFACE)
target_include_directories(conventions INTERFACE csrc)
target_link_libraries(_native PRIVATE conventions Threads::Threads)
install(TARGETS _native LIBRARY DESTINATION tenuto)

# The kernels use GCC's vector extensions. Without them, models run on llama.cpp's.
if(MSVC)
  return()
endif()

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "Tenuto's kernels use GCC's vector extensions: build with GCC or Clang.")
endif()

# Without contraction, the source alone decides how each float is rounded: two copies of an inlined
# loop cannot differ in their last bit.
target_compile_options(conventions INTERFACE -Wall -Wextra -ffp-contract=off -fno-math-errno)

if(MINGW)
  # It would need its compiler's DLLs. And GCC cannot align the stack there for wide vectors.
  target_link_options(_native PRIVATE -static)
  target_compile_options(conventions INTERFACE $<$<CXX_COMPILER_ID:GNU>:-Wa,-muse-unaligned-vector-move>)
endif()

option(TENUTO_THIS_PROCESSOR "Of the tuned kernels, build only those that this processor takes" OFF)

# One source file, compiled once for each instruction set. Oldest first: of an inline function that
# several objects share, the linker keeps the first copy.
function(add_kernel_set isa)
  add_library(${isa} OBJECT csrc/kernels/kernel_set.cpp)
  target_compile_definitions(${isa} PRIVATE TENUTO_ISA=${isa} TENUTO_ISA_HEADER="isa/${isa}.h")
  target_compile_options(${isa} PRIVATE ${ARGN})
  target_link_libraries(${isa} PRIVATE conventions)
  target_link_libraries(_native PRIVATE ${isa})
  set_property(SOURCE csrc/kernels/dispatch.cpp APPEND PROPERTY COMPILE_DEFINITIONS TENUTO_HAS_${isa})
endfunction()

# The last of these sets whose feature the compiler finds on this processor, or else all of them.
function(choose_sets result)
  set(chosen ${ARGN})
  if(TENUTO_THIS_PROCESSOR)
    set(feature_avx2 AVX2)
    set(feature_avxvnni AVXVNNI)
    set(feature_avx512 AVX512BW)
    set(feature_avx512vnni AVX512VNNI)
    execute_process(COMMAND ${CMAKE_CXX_COMPILER} -march=native -dM -E -x c++ /dev/null
      OUTPUT_VARIABLE macros ERROR_QUIET)
    foreach(isa IN LISTS ARGN)
      if(macros MATCHES "__${feature_${isa}}__")
        set(chosen ${isa})
      endif()
    endforeach()
  endif()
  set(${result} ${chosen} PARENT_SCOPE)
endfunction()

include(CheckCXXCompilerFlag)
add_kernel_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avxvnni ${avx2} -mavxvnni)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(avx512vnni ${avx512} -mavx512vnni)
  choose_sets(sets avx2 avxvnni avx512 avx512vnni)
  check_cxx_compiler_flag(-mavxvnni KNOWS_AVXVNNI)  # since GCC 11
  foreach(isa IN LISTS sets)
    if(KNOWS_AVXVNNI OR NOT isa STREQUAL avxvnni)
      add_kernel_set(${isa} ${${isa}})
    endif()
  endforeach()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # GCC's early scheduling unpacks so far ahead that it runs out of registers.
  set(in_order $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_kernel_set(neon -march=armv8.2-a+dotprod ${in_order})
  check_cxx_compiler_flag(-march=armv8.2-a+dotprod+i8mm KNOWS_I8MM)  # since GCC 10
  if(KNOWS_I8MM AND CMAKE_SYSTEM_NAME STREQUAL "Linux")  # where dispatch.cpp can detect it
    add_kernel_set(i8mm -march=armv8.2-a+dotprod+i8mm ${in_order})
  endif()
endif()
