add_executable(treadle_host_time host_time.cpp)
target_link_libraries(treadle_host_time PRIVATE treadle)
target_include_directories(treadle_host_time PRIVATE ${PROJECT_SOURCE_DIR}/src)

# On the driver that runs nothing, this shows only that the program works.
add_test(NAME Benchmark.HostTimeRuns
  COMMAND ${CMAKE_COMMAND} -E env TREADLE_CACHE_MAX_BYTES=0
          TREADLE_CUDA_DRIVER=$<TARGET_FILE:treadle_fake_cuda>
          TREADLE_NVRTC=$<TARGET_FILE:treadle_fake_cuda> $<TARGET_FILE:treadle_host_time>)
set_tests_properties(Benchmark.HostTimeRuns PROPERTIES
  PASS_REGULAR_EXPRESSION "\"engine\": \"sm90\", \"execute_us\": [0-9]")
