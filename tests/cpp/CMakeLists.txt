add_library(treadle_internals INTERFACE)
target_link_libraries(treadle_internals INTERFACE treadle)
target_include_directories(treadle_internals INTERFACE
  ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/kernels)

add_library(treadle_fake_cuda MODULE fake_cuda.cpp fake_cuda_defaults.cpp)
target_include_directories(treadle_fake_cuda PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(treadle_fake_cuda PRIVATE ${CMAKE_DL_LIBS})

add_executable(treadle_probe probe.cpp)
target_link_libraries(treadle_probe PRIVATE treadle_internals)
target_compile_options(treadle_probe PRIVATE -O0)

add_library(treadle_test_support OBJECT support.cpp)
target_link_libraries(treadle_test_support PUBLIC treadle_internals GTest::gmock GTest::gtest_main)

# A new *_test.cpp joins a program by its name: cpu_* the CPU engine's, sm90_*layout the one
# that runs on a device, shipped_* the one that runs NVRTC, and any other treadle_tests.
file(GLOB cpu_tests CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} cpu_*_test.cpp)
list(APPEND cpu_tests dropout_test.cpp)
file(GLOB sm90_tests CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} sm90_*layout_test.cpp)
file(GLOB shipped_tests CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} shipped_*_test.cpp)
file(GLOB other_tests CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *_test.cpp)
list(REMOVE_ITEM other_tests ${cpu_tests} ${sm90_tests} ${shipped_tests} device_test.cpp)

add_executable(treadle_tests ${other_tests})
target_link_libraries(treadle_tests PRIVATE treadle_test_support)
target_compile_definitions(treadle_tests PRIVATE
  TREADLE_PROBE="$<TARGET_FILE:treadle_probe>" TREADLE_FAKE_CUDA="$<TARGET_FILE:treadle_fake_cuda>")
add_dependencies(treadle_tests treadle_probe treadle_fake_cuda)
gtest_discover_tests(treadle_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 120)

add_executable(treadle_cpu_tests ${cpu_tests})
target_link_libraries(treadle_cpu_tests PRIVATE treadle_internals GTest::gtest_main)
gtest_discover_tests(treadle_cpu_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 120)

# One test for each variant, so that ctest spreads the compiler over the cores.
add_executable(treadle_shipped_kernel_tests shipped.cpp ${shipped_tests})
target_link_libraries(treadle_shipped_kernel_tests PRIVATE
  treadle_internals GTest::gmock GTest::gtest_main)
target_compile_definitions(treadle_shipped_kernel_tests PRIVATE
  TREADLE_VENV="${PROJECT_SOURCE_DIR}/.venv"
  TREADLE_SUPPORT_MATRIX="$<TARGET_FILE:treadle_support_matrix>")
add_dependencies(treadle_shipped_kernel_tests treadle_support_matrix)
gtest_discover_tests(treadle_shipped_kernel_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 1800)

# A program of its own, since a process opens one driver.
if(TREADLE_BUILD_EMULATOR)
  add_executable(treadle_device_tests device_test.cpp)
  target_link_libraries(treadle_device_tests PRIVATE treadle_test_support treadle_emulator)
  target_include_directories(treadle_device_tests PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_compile_definitions(treadle_device_tests PRIVATE
    TREADLE_EMULATOR="$<TARGET_FILE:treadle_emulator>")
  gtest_discover_tests(treadle_device_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 120)
endif()

# On the device that TREADLE_TEST_DEVICE names, like the tile tests.
add_executable(treadle_sm90_layout_tests ${sm90_tests})
target_link_libraries(treadle_sm90_layout_tests PRIVATE treadle_tile_harness)
add_test(NAME sm90_layouts COMMAND treadle_sm90_layout_tests)
set_tests_properties(sm90_layouts PROPERTIES LABELS device)

add_test(NAME Example.BuildsAgainstTheInstalledPackageAndRuns
  COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR} -DCONFIG=$<CONFIG>
          -DEXAMPLE=${PROJECT_SOURCE_DIR}/examples/cpp -DSCRATCH=${CMAKE_CURRENT_BINARY_DIR}/outside
          -DCOMPILER=${CMAKE_CXX_COMPILER} -DFLAGS=${CMAKE_CXX_FLAGS} -DGENERATOR=${CMAKE_GENERATOR}
          -P ${CMAKE_CURRENT_SOURCE_DIR}/installed_example.cmake)
