# The Python package. It is the install component `python`, from which pip makes a wheel, and the
# build also assembles it in python/kintsu.
add_library(kintsu_torch SHARED ${PROJECT_SOURCE_DIR}/alloc/torch/plain.cpp)
target_include_directories(kintsu_torch PRIVATE ${PROJECT_SOURCE_DIR}/alloc/framework)
target_link_libraries(kintsu_torch PRIVATE kintsu)
set_target_properties(kintsu_torch PROPERTIES CXX_VISIBILITY_PRESET hidden INSTALL_RPATH $ORIGIN)
set(parts kintsu kintsu_torch kintsu_command kintsu_attribution ${KINTSU_MODULES})

# It reads the interpreter's own structs, so each new Python has to be looked at first.
find_package(Python COMPONENTS Interpreter Development.Module)
if(Python_FOUND AND Python_VERSION VERSION_GREATER_EQUAL 3.10 AND Python_VERSION VERSION_LESS 3.15)
  Python_add_library(_frames MODULE WITH_SOABI frames/module.c frames/sites.c)
  target_include_directories(_frames PRIVATE ${PROJECT_SOURCE_DIR}/include
                             ${PROJECT_SOURCE_DIR}/alloc/framework)
  target_compile_definitions(_frames PRIVATE NDEBUG)
  set_target_properties(_frames PROPERTIES C_VISIBILITY_PRESET hidden)
  install(TARGETS _frames DESTINATION kintsu COMPONENT python EXCLUDE_FROM_ALL)
  list(APPEND parts _frames)
else()
  message(WARNING "Without the headers of Python 3.10 to 3.14, blocks will not name their lines")
endif()

set(CMAKE_INSTALL_MESSAGE NEVER)
set(component COMPONENT python EXCLUDE_FROM_ALL)
install(DIRECTORY kintsu DESTINATION . ${component} PATTERN __pycache__ EXCLUDE)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include DESTINATION kintsu ${component})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/alloc/torch/ DESTINATION kintsu/adapter ${component}
        PATTERN plain.cpp EXCLUDE)
install(FILES ${PROJECT_SOURCE_DIR}/alloc/framework/framework.h DESTINATION kintsu/adapter
        ${component})
# A wheel cannot hold links.
install(PROGRAMS $<TARGET_FILE:kintsu> RENAME $<TARGET_SONAME_FILE_NAME:kintsu>
        DESTINATION kintsu/lib ${component})
install(PROGRAMS $<TARGET_FILE:kintsu_attribution> DESTINATION kintsu/lib ${component}
        RENAME $<TARGET_SONAME_FILE_NAME:kintsu_attribution>)
install(TARGETS kintsu_torch ${KINTSU_MODULES} DESTINATION kintsu/lib ${component})
if(TARGET kintsu_preload)
  install(TARGETS kintsu_preload DESTINATION kintsu/lib ${component})
endif()
install(TARGETS kintsu_command DESTINATION kintsu/bin ${component})

add_custom_target(kintsu_python ALL
  COMMAND ${CMAKE_COMMAND} -E rm -rf ${CMAKE_CURRENT_BINARY_DIR}/kintsu
  COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --component python
          --prefix ${CMAKE_CURRENT_BINARY_DIR}
  COMMENT "Assembling the Python package" VERBATIM)
add_dependencies(kintsu_python ${parts})
