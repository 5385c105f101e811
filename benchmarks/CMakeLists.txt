add_executable(treadle_host_time host_time.cpp)
target_link_libraries(treadle_host_time PRIVATE treadle)
target_include_directories(treadle_host_time PRIVATE ${PROJECT_SOURCE_DIR}/src)
