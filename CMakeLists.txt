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

# There, ggml's DLLs keep to themselves what the kernels attach to. Models run on llama.cpp's.
if(WIN32)
  return()
endif()

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "Tenuto's kernels use GCC's vector extensions: build with GCC or Clang.")
endif()

# Without contraction, the source alone decides how each float is rounded: two copies of an inlined
# loop cannot differ in their last bit.
target_compile_options(conventions INTERFACE -Wall -Wextra -ffp-contract=off -fno-math-errno)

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

include(CheckCXXCompilerFlag)
add_kernel_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernel_set(avx2 ${avx2})
  check_cxx_compiler_flag(-mavxvnni KNOWS_AVXVNNI)  # since GCC 11
  if(KNOWS_AVXVNNI)
    add_kernel_set(avxvnni ${avx2} -mavxvnni)
  endif()
  add_kernel_set(avx512 ${avx512})
  add_kernel_set(avx512vnni ${avx512} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # GCC's early scheduling unpacks so far ahead that it runs out of registers.
  set(in_order $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_kernel_set(neon -march=armv8.2-a+dotprod ${in_order})
  check_cxx_compiler_flag(-march=armv8.2-a+dotprod+i8mm KNOWS_I8MM)  # since GCC 10
  if(KNOWS_I8MM AND CMAKE_SYSTEM_NAME STREQUAL "Linux")  # where dispatch.cpp can detect it
    add_kernel_set(i8mm -march=armv8.2-a+dotprod+i8mm ${in_order})
  endif()
endif()
