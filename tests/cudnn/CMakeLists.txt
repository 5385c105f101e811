add_executable(treadle_cudnn_tests frontend_test.cpp)
target_link_libraries(treadle_cudnn_tests PRIVATE
  treadle::cudnn_frontend treadle::cudnn_stand_in GTest::gtest_main)
# Callers such as Transformer Engine compile the header as C++17.
set_target_properties(treadle_cudnn_tests PROPERTIES CXX_STANDARD 17)
target_compile_definitions(treadle_cudnn_tests PRIVATE
  TREADLE_FIXTURE="${CMAKE_CURRENT_SOURCE_DIR}/attention-v1.bin")
add_test(NAME cudnn_frontend COMMAND treadle_cudnn_tests)

# tools/fuzz_cudnn.sh links it to libFuzzer. This keeps it compiling.
add_library(treadle_cudnn_fuzz OBJECT fuzz.cpp)
target_link_libraries(treadle_cudnn_fuzz PRIVATE treadle::cudnn_frontend)
target_include_directories(treadle_cudnn_fuzz PRIVATE
  ${PROJECT_SOURCE_DIR}/adapters/cudnn ${PROJECT_SOURCE_DIR}/src)
target_compile_options(treadle_cudnn_fuzz PRIVATE -O0)
