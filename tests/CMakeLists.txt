kintsu_find_dependency(kintsu::check HEADER check.h NAMES check_pic check PACKAGE check)
# Debian's Check is built with subunit; others' may not be.
kintsu_find_dependency(kintsu::subunit HEADER subunit/child.h NAMES subunit OPTIONAL)
target_link_libraries(kintsu::check INTERFACE $<TARGET_NAME_IF_EXISTS:kintsu::subunit> m rt)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.c)
add_library(kintsu_test_support STATIC ${support_sources})
target_include_directories(kintsu_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(kintsu_test_support PUBLIC kintsu_sim kintsu_static kintsu::check)

# kintsu_add_test(NAME source...): a Check program that runs under support/harness.c.
function(kintsu_add_test name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE kintsu_test_support)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

file(GLOB test_sources CONFIGURE_DEPENDS test_*.c)
foreach(source ${test_sources})
  get_filename_component(name ${source} NAME_WE)
  kintsu_add_test(${name} ${source})
endforeach()
target_compile_definitions(test_host PRIVATE
  HOST_BACKEND="${KINTSU_HOST_BACKEND}" SANITIZED=$<BOOL:${KINTSU_SANITIZE}>)
if(KINTSU_HAVE_CUDA)
  target_include_directories(test_driver_cuda_api SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
endif()

add_subdirectory(packaging)
if(KINTSU_BUILD_COMMAND)
  add_subdirectory(tools)
endif()
