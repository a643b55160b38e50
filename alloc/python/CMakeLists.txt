# The Python package. It is the install component `python`, from which pip makes a wheel, and the
# build also assembles it in python/kintsu.
set(parts "")
if(CMAKE_CXX_COMPILER_LOADED)
  add_library(kintsu_torch SHARED ${PROJECT_SOURCE_DIR}/alloc/torch/pluggable.cpp)
  target_include_directories(kintsu_torch PRIVATE ${PROJECT_SOURCE_DIR}/alloc/interface)
  target_link_libraries(kintsu_torch PRIVATE kintsu)
  set_target_properties(kintsu_torch PROPERTIES CXX_VISIBILITY_PRESET hidden)
  target_link_options(kintsu_torch PRIVATE LINKER:--version-script=${exports})
  kintsu_set_runpath(kintsu_torch $ORIGIN)
  list(APPEND parts kintsu_torch)
endif()
set(libraries kintsu)
if(TARGET kintsu_attribution)
  list(APPEND libraries kintsu_attribution)
endif()
list(APPEND parts ${libraries} kintsu_command ${KINTSU_MODULES})

# It reads the interpreter's own structs, so each new Python has to be looked at first, and the
# stable ABI cannot carry it. Python picks its own module by the suffix, so a package may hold several.
set(KINTSU_PYTHON_HEADERS "" CACHE STRING
    "Folders such as include/python3.12, to name lines in those Pythons rather than in the one found")
set(frames_modules "")
set(base_sources array.c error.c host.c table.c units.c)
list(TRANSFORM base_sources PREPEND ${PROJECT_SOURCE_DIR}/alloc/base/)
add_library(frames_base OBJECT EXCLUDE_FROM_ALL ${base_sources})
target_include_directories(frames_base PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(frames_base PRIVATE _GNU_SOURCE)
set_target_properties(frames_base PROPERTIES C_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON)
function(kintsu_add_frames abi headers)
  set(target frames_${abi})
  add_library(${target} MODULE frames/module.c frames/module_paths.c frames/referrers.c
                             frames/sites.c frames/variables.c)
  target_link_libraries(${target} PRIVATE frames_base)
  target_link_options(${target} PRIVATE
                      LINKER:--version-script=${PROJECT_SOURCE_DIR}/alloc/python/frames/exports.map)
  target_compile_options(${target} PRIVATE -iquote ${PROJECT_SOURCE_DIR}/alloc)
  target_include_directories(${target} SYSTEM PRIVATE ${headers})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include
                             ${PROJECT_SOURCE_DIR}/alloc/interface)
  target_compile_definitions(${target} PRIVATE NDEBUG)
  set_target_properties(${target} PROPERTIES C_VISIBILITY_PRESET hidden
                        PREFIX "" OUTPUT_NAME _frames SUFFIX .${abi}.so)
  set(frames_modules ${frames_modules} ${target} PARENT_SCOPE)
endfunction()

foreach(headers ${KINTSU_PYTHON_HEADERS})
  if(NOT headers MATCHES "/python3\\.(1[0-4])$")
    message(FATAL_ERROR "KINTSU_PYTHON_HEADERS: ${headers} is not of Python 3.10 to 3.14")
  endif()
  kintsu_add_frames(cpython-3${CMAKE_MATCH_1}-${CMAKE_SYSTEM_PROCESSOR}-linux-gnu ${headers})
endforeach()
if(NOT frames_modules)
  find_package(Python COMPONENTS Interpreter Development.Module)
  if(Python_FOUND AND Python_VERSION VERSION_GREATER_EQUAL 3.10 AND Python_VERSION VERSION_LESS 3.15)
    kintsu_add_frames(${Python_SOABI} "${Python_INCLUDE_DIRS}")
  else()
    message(WARNING "Without the headers of Python 3.10 to 3.14, blocks will not name their lines. "
                    "On Debian and Ubuntu:\n  apt-get install python3-dev\n")
  endif()
endif()
list(APPEND parts ${frames_modules})
set_property(GLOBAL PROPERTY KINTSU_FRAMES_MODULES ${frames_modules})

# kintsu_install_package(FOLDER option...): the package, less its programs and two libraries.
function(kintsu_install_package folder)
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/alloc/python/kintsu/ ${PROJECT_SOURCE_DIR}/include
          DESTINATION ${folder} ${ARGN} PATTERN __pycache__ EXCLUDE)
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/alloc/torch/ DESTINATION ${folder}/adapter ${ARGN}
          PATTERN pluggable.cpp EXCLUDE)
  install(FILES ${PROJECT_SOURCE_DIR}/alloc/interface/framework.h DESTINATION ${folder}/adapter
          ${ARGN})
  if(TARGET kintsu_torch)
    install(TARGETS kintsu_torch DESTINATION ${folder}/lib ${ARGN})
  endif()
  get_property(modules GLOBAL PROPERTY KINTSU_FRAMES_MODULES)
  foreach(module ${modules})
    install(TARGETS ${module} DESTINATION ${folder} ${ARGN})
  endforeach()
endfunction()

set(CMAKE_INSTALL_MESSAGE NEVER)
set(component COMPONENT python EXCLUDE_FROM_ALL)
kintsu_install_package(kintsu ${component})
kintsu_install_programs(kintsu ${component})
# A wheel cannot hold links.
foreach(library ${libraries})
  install(PROGRAMS $<TARGET_FILE:${library}> RENAME $<TARGET_SONAME_FILE_NAME:${library}>
          DESTINATION kintsu/lib ${component})
endforeach()

add_custom_target(kintsu_python ALL
  COMMAND ${CMAKE_COMMAND} -E rm -rf ${CMAKE_CURRENT_BINARY_DIR}/kintsu
  COMMAND ${CMAKE_COMMAND} -E env --unset=DESTDIR
          ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --component python
          --prefix ${CMAKE_CURRENT_BINARY_DIR}
  COMMENT "Assembling the Python package" VERBATIM)
add_dependencies(kintsu_python ${parts})
