# In place of llama-lean.cmake, for a wheel that runs on other machines: on x86-64 it needs AVX2,
# and no library but the system's own. Tenuto's kernels choose their instructions at run time.

set(GGML_NATIVE OFF CACHE BOOL "" FORCE)
set(GGML_OPENMP OFF CACHE BOOL "" FORCE)
set(GGML_RPC ON CACHE BOOL "" FORCE)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  foreach(feature SSE42 AVX AVX2 BMI2 FMA F16C)
    set(GGML_${feature} ON CACHE BOOL "" FORCE)
  endforeach()
endif()
include("${CMAKE_CURRENT_LIST_DIR}/llama-lean.cmake")
