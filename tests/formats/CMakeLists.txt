# For `make test-formats`.
add_executable(formats_job job.c)
target_link_libraries(formats_job PRIVATE kintsu_sim)
