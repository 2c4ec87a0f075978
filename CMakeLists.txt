cmake_minimum_required(VERSION 3.21)
project(tenuto LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "Tenuto's kernels use GCC's vector extensions: build with GCC or Clang.")
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE
  csrc/module.cpp
  csrc/sampling.cpp
  csrc/bridge/accelerator.cpp
  csrc/bridge/buffers.cpp
  csrc/bridge/ggml.cpp
  csrc/bridge/nodes.cpp
  csrc/bridge/pager.cpp
  csrc/kernels/dispatch.cpp
  csrc/kernels/layout.cpp
  csrc/kernels/plain.cpp)

# Without contraction, the source alone decides how each float is rounded: two copies of an inlined
# loop cannot differ in their last bit.
add_library(conventions INTERFACE)
target_include_directories(conventions INTERFACE csrc)
target_compile_options(conventions INTERFACE -Wall -Wextra -ffp-contract=off -fno-math-errno)
target_link_libraries(_native PRIVATE conventions Threads::Threads)

# One source file, compiled once for each instruction set. Oldest first: of an inline function that
# several objects share, the linker keeps the first copy.
function(add_kernel_set isa)
  add_library(${isa} OBJECT csrc/kernels/kernel_set.cpp)
  target_compile_definitions(${isa} PRIVATE TENUTO_ISA=${isa} TENUTO_ISA_HEADER="isa/${isa}.h")
  target_compile_options(${isa} PRIVATE ${ARGN})
  target_link_libraries(${isa} PRIVATE conventions)
  target_link_libraries(_native PRIVATE ${isa})
endfunction()

add_kernel_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernel_set(avx2 -mavx2 -mfma -mf16c)
  add_kernel_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
endif()

install(TARGETS _native LIBRARY DESTINATION tenuto)
