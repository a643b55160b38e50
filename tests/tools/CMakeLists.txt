foreach(name test_text_trace test_printable test_limit_search test_target_sim test_command)
  kintsu_add_test(${name} ${name}.c)
  target_link_libraries(${name} PRIVATE kintsu_tools)
endforeach()

target_sources(test_command PRIVATE command.c)
add_dependencies(test_command kintsu_command)
