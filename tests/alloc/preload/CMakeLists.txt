# The programs run on the GPU if there is one, and otherwise on fake/.
if(NOT TARGET kintsu_preload OR NOT KINTSU_HAVE_CUDA OR CUDAToolkit_VERSION VERSION_LESS 13)
  add_test(NAME test_preload COMMAND ${CMAKE_COMMAND} -E echo
           "SKIPPED the preload library: its tests need the headers of CUDA 13, and no sanitizer")
  return()
endif()
set(folder ${PROJECT_BINARY_DIR}/preload-tests)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${folder})
include_directories(SYSTEM ${CUDAToolkit_INCLUDE_DIRS})

add_library(fake_cuda SHARED fake/contexts.c fake/memory.c fake/streams.c)
target_link_libraries(fake_cuda PRIVATE kintsu_sim)
target_link_options(fake_cuda PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/fake/exports.map,-Bsymbolic,--hash-style=both)
set_target_properties(fake_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY ${folder}/fake)

add_library(preload_library SHARED programs/library.c)
set_target_properties(preload_library PROPERTIES OUTPUT_NAME cudart_like
                      LIBRARY_OUTPUT_DIRECTORY ${folder})
add_library(preload_early MODULE programs/early.c)
set_target_properties(preload_early PROPERTIES OUTPUT_NAME early LIBRARY_OUTPUT_DIRECTORY ${folder})
add_library(preload_constructor MODULE programs/constructor.c)
set_target_properties(preload_constructor PROPERTIES OUTPUT_NAME constructor
                      LIBRARY_OUTPUT_DIRECTORY ${folder}/fake)
foreach(name scenarios races jobs finder linked framework)
  add_executable(preload_${name} programs/${name}.c)
  target_compile_options(preload_${name} PRIVATE -g -O1)
  set_target_properties(preload_${name} PROPERTIES OUTPUT_NAME ${name})
endforeach()
# No search path leads to the stand-in: the test chooses the driver.
foreach(name scenarios races jobs linked framework library early)
  target_link_libraries(preload_${name} PRIVATE -L${folder}/fake -l:libcuda.so.1)
  add_dependencies(preload_${name} fake_cuda)
endforeach()
target_link_libraries(preload_scenarios PRIVATE Threads::Threads)
target_link_libraries(preload_races PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(preload_races PROPERTIES ENABLE_EXPORTS ON)
add_dependencies(preload_races preload_constructor)
add_dependencies(preload_jobs preload_early)
target_link_libraries(preload_jobs PRIVATE preload_library)
target_link_libraries(preload_finder PRIVATE ${CMAKE_DL_LIBS})
target_link_libraries(preload_linked PRIVATE kintsu)
# Its calls of the driver are bound at the start, and their table is then read-only.
target_link_libraries(preload_framework PRIVATE kintsu_interface -Wl,-z,now,-z,relro)
target_include_directories(preload_framework PRIVATE ${PROJECT_SOURCE_DIR}/alloc)
target_compile_definitions(preload_framework PRIVATE KINTSU_LIBRARY="$<TARGET_FILE:kintsu>"
                           KINTSU_PRELOAD="$<TARGET_FILE:kintsu_preload>")
add_dependencies(preload_framework kintsu kintsu_preload)

# These are slow to compile, and of no use without a GPU.
if(NOT EXISTS /dev/nvidiactl AND NOT EXISTS /dev/dxg)
  set(only_on_demand EXCLUDE_FROM_ALL)
endif()
foreach(name libraries_static libraries_shared)
  add_executable(${name} ${only_on_demand} programs/libraries.cu)
  target_link_libraries(${name} PRIVATE CUDA::cublas CUDA::cufft CUDA::cusolver)
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES 75-virtual)
endforeach()
target_compile_options(libraries_static PRIVATE -g)
target_compile_options(libraries_shared PRIVATE --default-stream=per-thread)
set_target_properties(libraries_shared PROPERTIES CUDA_RUNTIME_LIBRARY Shared)
foreach(name leak leak_with_header)
  add_executable(${name} ${only_on_demand} programs/leak.c)
  target_link_libraries(${name} PRIVATE CUDA::cudart_static)
endforeach()
target_compile_options(leak PRIVATE -g)
target_compile_options(leak_with_header PRIVATE "SHELL:-include kintsu/cuda_compat.h")
target_link_libraries(leak_with_header PRIVATE kintsu)

find_package(Python3 COMPONENTS Interpreter REQUIRED)
foreach(name test_preload test_real_programs test_top)
  add_test(NAME ${name} COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/${name}.py)
  # Some fill the GPU, and some count its free bytes.
  set_tests_properties(${name} PROPERTIES ENVIRONMENT KINTSU_BUILD=${PROJECT_BINARY_DIR}
                       SKIP_RETURN_CODE 77 RUN_SERIAL ON)
endforeach()
