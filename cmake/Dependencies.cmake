set(THREADS_PREFER_PTHREAD_FLAG ON)
find_package(Threads REQUIRED)

# kintsu_find_dependency(TARGET HEADER file NAMES library... PACKAGE debian-package [OPTIONAL])
#
# Defines the imported TARGET. An archive is preferred to a shared library, so that the command and
# the tests can be copied to a GPU machine that has none of these packages.
function(kintsu_find_dependency target)
  cmake_parse_arguments(PARSE_ARGV 1 arg OPTIONAL "HEADER;PACKAGE" NAMES)
  string(MAKE_C_IDENTIFIER ${target} id)
  set(CMAKE_FIND_LIBRARY_SUFFIXES .a .so)
  find_library(${id}_LIBRARY NAMES ${arg_NAMES})
  find_path(${id}_INCLUDE_DIR ${arg_HEADER})
  mark_as_advanced(${id}_LIBRARY ${id}_INCLUDE_DIR)
  if(${id}_LIBRARY AND ${id}_INCLUDE_DIR)
    add_library(${target} UNKNOWN IMPORTED GLOBAL)
    set_target_properties(${target} PROPERTIES
      IMPORTED_LOCATION ${${id}_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${${id}_INCLUDE_DIR})
  elseif(NOT arg_OPTIONAL)
    message(FATAL_ERROR "${arg_HEADER} or its library is missing. On Debian and Ubuntu it is in "
                        "the package ${arg_PACKAGE}, and `make` installs it.")
  endif()
endfunction()
