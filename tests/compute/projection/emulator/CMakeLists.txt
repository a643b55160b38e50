# The projectors' GPU tests, with the kernels' own source compiled for the CPU (emulator.hpp).
set(compute ${PROJECT_SOURCE_DIR}/compute)
file(GLOB kernels CONFIGURE_DEPENDS ${compute}/cuda/project_*.cu)
file(GLOB host CONFIGURE_DEPENDS ${compute}/project/*.c)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS
  "-Wno-unknown-pragmas;-Wno-sign-conversion;-fno-strict-aliasing;$<$<CXX_COMPILER_ID:GNU>:-fno-extern-tls-init>")

add_library(emulated_host OBJECT ${host} ${compute}/elements.c ${compute}/failure.c emulator.cpp
            ../test_projection.c ../place.c ../reference.c ../../../support/harness.c)
target_include_directories(emulated_host PUBLIC ${compute} ../../.. ${PROJECT_SOURCE_DIR}/alloc)
target_include_directories(emulated_host SYSTEM PUBLIC .)
target_compile_definitions(emulated_host PRIVATE EMULATED)
target_link_libraries(emulated_host PUBLIC kintsu kintsu::check Threads::Threads)

# The plans follow the count of multiprocessors and their shared memory, and the older GPU has no
# mma for these types.
function(add_emulated_test name architecture multiprocessors shared_bytes)
  add_executable(${name} device.cpp ${kernels})
  target_compile_definitions(${name} PRIVATE __CUDA_ARCH__=${architecture}
                             MULTIPROCESSORS=${multiprocessors} SHARED_BYTES=${shared_bytes})
  target_link_libraries(${name} PRIVATE emulated_host)
  add_test(NAME ${name} COMMAND ${name})
endfunction()
add_emulated_test(test_projection_emulated 800 132 232448)
target_compile_definitions(test_projection_emulated PRIVATE FAST_TF32=1)
add_emulated_test(test_projection_emulated_turing 750 2 65536)
