# A user's project, which test_installed.py builds against an installed kintsu.
cmake_minimum_required(VERSION 3.22)
project(user LANGUAGES C)
find_package(kintsu 0.1 REQUIRED)

add_executable(shared allocate.c)
target_link_libraries(shared PRIVATE kintsu::kintsu)
add_executable(static allocate.c)
target_link_libraries(static PRIVATE kintsu::archive)
add_executable(attribute attribute.c)
target_link_libraries(attribute PRIVATE kintsu::attribution)
