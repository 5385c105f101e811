# The kernels are embedded and the emulator is opened at run time, so the program can be copied
# alone to a machine with a GPU.
file(GLOB test_kernels CONFIGURE_DEPENDS kernels/*)
set(entries "")
foreach(path IN LISTS test_kernels)
  cmake_path(GET path FILENAME name)
  file(READ ${path} text)
  string(APPEND entries "{\"${name}\", R\"treadle_file(${text})treadle_file\"},\n")
endforeach()
file(CONFIGURE OUTPUT test_kernels.inc CONTENT "@entries@" @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${test_kernels})

# It has the main function, which chooses the device.
add_library(treadle_tile_harness OBJECT harness.cpp)
target_include_directories(treadle_tile_harness
  PUBLIC ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/kernels
  PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(treadle_tile_harness PUBLIC treadle GTest::gtest ${CMAKE_DL_LIBS})
target_compile_definitions(treadle_tile_harness PRIVATE
  TREADLE_TEST_CACHE="${CMAKE_CURRENT_BINARY_DIR}/cache")

if(TARGET treadle_emulator)
  add_dependencies(treadle_tile_harness treadle_emulator)
  target_compile_definitions(treadle_tile_harness PRIVATE
    TREADLE_EMULATOR="$<TARGET_FILE:treadle_emulator>")
endif()

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(treadle_tile_tests ${sources})
target_link_libraries(treadle_tile_tests PRIVATE treadle_tile_harness)
add_test(NAME tile COMMAND treadle_tile_tests)
set_tests_properties(tile PROPERTIES LABELS device)
if(TARGET treadle_emulator)
  add_dependencies(treadle_tile_tests treadle_emulator)
endif()
