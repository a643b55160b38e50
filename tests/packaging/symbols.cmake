# Both libraries define exactly the headers' functions, and the shared one needs next to nothing.
cmake_minimum_required(VERSION 3.22)

file(READ ${HEADER} header)
file(READ ${FRAMEWORK_HEADER} framework_header)
file(READ ${CUDA_HEADER} cuda_header)
string(REGEX MATCHALL "\nKINTSU_API [^(]*" declared "${header}${framework_header}${cuda_header}")
list(TRANSFORM declared REPLACE ".*[ *]" "")
list(SORT declared)

function(expect_declared_symbols library)
  execute_process(COMMAND ${NM} --defined-only --extern-only ${ARGN} ${library}
                  OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL " [A-Za-z] [^\n]+" defined "${listing}")
  list(TRANSFORM defined REPLACE "^ . " "")
  list(SORT defined)
  if(NOT defined OR NOT defined STREQUAL declared)
    message(SEND_ERROR "${library} defines\n${defined}\nbut the header declares\n${declared}")
  endif()
endfunction()

expect_declared_symbols(${SHARED} --dynamic)
expect_declared_symbols(${ARCHIVE})

execute_process(COMMAND ${CMAKE_COMMAND} -E env LC_ALL=C ${READELF} --dynamic ${SHARED}
                OUTPUT_VARIABLE dynamic COMMAND_ERROR_IS_FATAL ANY)
if(NOT dynamic MATCHES "soname: .libkintsu\\.so\\.[0-9]+" OR NOT dynamic MATCHES NODELETE)
  message(SEND_ERROR "The SONAME or the NODELETE flag is missing:\n${dynamic}")
endif()
if(dynamic MATCHES STATIC_TLS)
  message(SEND_ERROR "Static TLS can make dlopen fail:\n${dynamic}")
endif()

# An unmatched bracket would glue the items of a CMake list together.
string(REPLACE "[" "" dynamic "${dynamic}")
string(REGEX MATCHALL "Shared library: [-+._a-zA-Z0-9]+" needed "${dynamic}")
list(TRANSFORM needed REPLACE "^Shared library: " "")
list(FILTER needed EXCLUDE REGEX "^(libc|libdl|libpthread|ld-linux.*)\\.so")
if(HOST_BACKEND STREQUAL jemalloc)
  list(FILTER needed EXCLUDE REGEX "^libjemalloc")
endif()
if(needed)
  message(SEND_ERROR "${SHARED} also needs ${needed}")
endif()
