add_executable(treadle_support_matrix main.cpp rows.cpp)
target_link_libraries(treadle_support_matrix PRIVATE treadle)
target_compile_options(treadle_support_matrix PRIVATE -O0)
target_compile_definitions(treadle_support_matrix PRIVATE
  TREADLE_FAKE_CUDA="$<TARGET_FILE:treadle_fake_cuda>")
add_dependencies(treadle_support_matrix treadle_fake_cuda)

set(page ${PROJECT_SOURCE_DIR}/docs/support.md)
add_test(NAME SupportMatrix.IsCurrent COMMAND treadle_support_matrix check ${page})
add_custom_target(support_matrix COMMAND treadle_support_matrix write ${page})
