find_package(Threads REQUIRED)

set(harness churn.c contender_kintsu.c measure.c)

add_executable(kintsu_speed_sim sim_main.c ${harness})
target_include_directories(kintsu_speed_sim PRIVATE ${PROJECT_SOURCE_DIR}/alloc)
target_compile_definitions(kintsu_speed_sim PRIVATE _GNU_SOURCE)
target_link_libraries(kintsu_speed_sim PRIVATE kintsu_static kintsu_sim Threads::Threads m)
