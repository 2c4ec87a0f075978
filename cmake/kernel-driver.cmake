# Adds tests/kernels/driver.cpp to Tenuto's own build, so that it gets the very kernel sets, flags
# and order of linking that _native gets. Pass this file as CMAKE_PROJECT_tenuto_INCLUDE.

function(add_driver)
  get_target_property(sources _native SOURCES)
  list(FILTER sources INCLUDE REGEX "csrc/kernels/")
  add_executable(driver tests/kernels/driver.cpp ${sources})
  get_target_property(libraries _native LINK_LIBRARIES)
  list(FILTER libraries EXCLUDE REGEX "nanobind|Python")
  target_link_libraries(driver PRIVATE ${libraries})

  if(WITH_SIMDE)
    target_compile_definitions(driver PRIVATE WITH_SIMDE)
    foreach(isa avxvnni avx512 avx512vnni)
      add_library(simde_${isa} OBJECT csrc/kernels/kernel_set.cpp)
      target_compile_definitions(simde_${isa} PRIVATE
        TENUTO_ISA=simde_${isa} TENUTO_ISA_HEADER="isa/${isa}.h")
      target_compile_options(simde_${isa} PRIVATE
        ${avx2} -O1 -Wno-psabi -include ${CMAKE_SOURCE_DIR}/tests/kernels/intrinsics.h)
      target_link_libraries(simde_${isa} PRIVATE conventions)
      target_link_libraries(driver PRIVATE simde_${isa})
    endforeach()
  endif()
endfunction()

cmake_language(DEFER CALL add_driver)
