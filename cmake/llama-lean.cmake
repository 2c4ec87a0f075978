# Included into llama.cpp's own build (see the Makefile), to make that quicker. ggml's arithmetic
# is compiled as usual, and whatever libllama runs for each step or each prompt is optimized too.

set(LLAMA_BUILD_COMMON OFF)  # which Tenuto never calls

# Compiles the sources of a target whose paths match at another level. They go last, since of
# an inline function that several objects share, the linker keeps the first copy.
function(set_optimization target pattern level)
  get_target_property(others ${target} SOURCES)
  get_target_property(folder ${target} SOURCE_DIR)
  set(matching ${others})
  list(FILTER matching INCLUDE REGEX "${pattern}")
  list(FILTER others EXCLUDE REGEX "${pattern}")
  set_property(TARGET ${target} PROPERTY SOURCES ${others} ${matching})
  foreach(source IN LISTS matching)
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY "${folder}")
    set_property(SOURCE "${source}" TARGET_DIRECTORY ${target} PROPERTY COMPILE_OPTIONS ${level})
    if(NOT level STREQUAL -Og)  # GCC crashes on a header that was compiled at another level
      set_property(SOURCE "${source}" TARGET_DIRECTORY ${target} PROPERTY SKIP_PRECOMPILE_HEADERS ON)
    endif()
  endforeach()
endfunction()

function(make_lean)
  if(WIN32)  # Tenuto's kernels call functions that ggml does not mark for export
    foreach(target ggml-base ggml-cpu)
      set_property(TARGET ${target} PROPERTY WINDOWS_EXPORT_ALL_SYMBOLS ON)
      target_link_options(${target} PRIVATE $<$<BOOL:${MINGW}>:LINKER:--export-all-symbols>)
    endforeach()
  endif()
  if(MINGW)  # older headers lack Windows 8's call, and GCC cannot align the stack for AVX there
    target_compile_options(ggml-cpu PRIVATE $<$<COMPILE_LANGUAGE:C>:-D_WIN32_WINNT=0x0601>
      $<$<CXX_COMPILER_ID:GNU>:-Wa,-muse-unaligned-vector-move>)
  endif()
  if(MSVC)
    return()
  endif()

  # The models' own files only describe their graphs.
  target_compile_options(llama PRIVATE -Og)
  set_property(TARGET llama PROPERTY UNITY_BUILD_BATCH_SIZE 48)
  target_precompile_headers(llama PRIVATE <algorithm> <cmath> <sstream> <llama-model.h>)
  set_optimization(llama "llama-(batch|context|graph|hparams|kv-cache|vocab)\\.cpp|recurrent|unicode\\.cpp" -O2)
  set_optimization(llama "^llama(\\.|-(adapter|arch|impl|io|kv-cache-|memory(-h|\\.)|mmap|model[.-]|moe))" -Og)
  set_optimization(llama "llama-(chat|grammar|model-saver|quant|sampler)|unicode-data" -O0)

  set_optimization(ggml-base "ggml-backend-meta|ggml-opt" -Og)
  if(TARGET ggml-rpc)
    target_compile_options(ggml-rpc PRIVATE -O1)
  endif()
  if(TARGET mtmd)
    target_compile_options(mtmd PRIVATE -O0)
    set_property(TARGET mtmd PROPERTY UNITY_BUILD_BATCH_SIZE 48)
    set_optimization(mtmd "mtmd-image" -O2)
  endif()
endfunction()

cmake_language(DEFER DIRECTORY "${CMAKE_SOURCE_DIR}" CALL make_lean)
