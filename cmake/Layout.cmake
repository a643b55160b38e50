# The command, the preload library and the modules find each other through a bin/ that lies beside a
# lib/. A build has that, and so has the Python package. An installed tree keeps it in
# LIBDIR/kintsu, whatever LIBDIR is, and links to the command from BINDIR. So no path is compiled
# in, and each tree can be moved.

# kintsu_install_programs(FOLDER option...), with the options of install().
function(kintsu_install_programs folder)
  foreach(target kintsu_preload ${KINTSU_MODULES})
    if(TARGET ${target})
      install(TARGETS ${target} DESTINATION ${folder}/lib ${ARGN})
    endif()
  endforeach()
  if(TARGET kintsu_command)
    install(TARGETS kintsu_command DESTINATION ${folder}/bin ${ARGN})
  endif()
endfunction()

# kintsu_set_runpath(TARGET folder...), for whatever is installed. Otherwise CMake makes room for
# the installed RUNPATH with empty entries, which the loader takes for the current folder.
function(kintsu_set_runpath target)
  set_target_properties(${target} PROPERTIES INSTALL_RPATH "${ARGN}" BUILD_WITH_INSTALL_RPATH ON)
endfunction()
