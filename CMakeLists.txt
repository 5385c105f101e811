cmake_minimum_required(VERSION 3.25)
project(treadle VERSION 0.1.0 LANGUAGES CXX)

option(TREADLE_BUILD_TESTS "Build the C++ tests, examples and benchmarks" OFF)
option(TREADLE_BUILD_EMULATOR "Build the stand-in driver that runs kernels on the CPU" OFF)
option(TREADLE_BUILD_PYTHON "Build the Python extension" OFF)
option(TREADLE_QUICK_BUILD "Precompile headers and join sources, in place of using ccache" OFF)
set(TREADLE_HOST_OPTIMIZATION "" CACHE STRING
    "In a quick build, a level such as -Og for all but the CPU engines")
set(TREADLE_TEST_CLANG "" CACHE STRING "In a quick build, a clang++ for the unoptimised tests")

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  find_program(TREADLE_CCACHE ccache)
  if(TREADLE_CCACHE AND NOT TREADLE_QUICK_BUILD AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
    set(CMAKE_CXX_COMPILER_LAUNCHER ${TREADLE_CCACHE})
  endif()
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
# Headers shared with the device hold `#pragma unroll`.
add_compile_options(-Wall -Wextra -Wno-unknown-pragmas)

include(GNUInstallDirs)
find_package(Threads REQUIRED)

file(GLOB_RECURSE kernel_files CONFIGURE_DEPENDS kernels/*)
# Leave out what editors drop beside the sources.
list(FILTER kernel_files EXCLUDE REGEX "(/[.#][^/]*|~)$")
set(embedded_kernels ${PROJECT_BINARY_DIR}/generated/embedded_kernels.cpp)
add_custom_command(
  OUTPUT ${embedded_kernels}
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/kernels "-DFILES=${kernel_files}"
          -DOUTPUT=${embedded_kernels} -P ${PROJECT_SOURCE_DIR}/cmake/embed_kernels.cmake
  DEPENDS ${kernel_files} cmake/embed_kernels.cmake
  COMMENT "Embedding kernels"
  VERBATIM)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
add_library(treadle STATIC ${sources} ${embedded_kernels})
add_library(treadle::treadle ALIAS treadle)
set_target_properties(treadle PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_features(treadle INTERFACE cxx_std_17)
target_include_directories(treadle
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
         $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE src kernels)
target_link_libraries(treadle PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
set_source_files_properties(src/runtime/system.cpp PROPERTIES
  COMPILE_DEFINITIONS TREADLE_VERSION="${PROJECT_VERSION}")

add_subdirectory(adapters/cudnn)
add_subdirectory(adapters/onnx)

# A wheel holds the extension alone.
if(NOT SKBUILD)
  include(cmake/install.cmake)
endif()

if(TREADLE_BUILD_TESTS)
  enable_testing()
  find_package(GTest REQUIRED)
  include(GoogleTest)
endif()
if(TREADLE_BUILD_EMULATOR)
  add_subdirectory(tests/emulator)
endif()
if(TREADLE_BUILD_TESTS)
  # Every other folder of tests that has a CMakeLists.txt.
  file(GLOB test_lists CONFIGURE_DEPENDS tests/*/CMakeLists.txt)
  list(FILTER test_lists EXCLUDE REGEX "/emulator/CMakeLists.txt$")
  foreach(test_list IN LISTS test_lists)
    cmake_path(GET test_list PARENT_PATH test_folder)
    add_subdirectory(${test_folder})
  endforeach()
  add_subdirectory(benchmarks)
endif()
if(TREADLE_BUILD_PYTHON)
  add_subdirectory(adapters/xla)
  add_subdirectory(python)
endif()

include(cmake/build_time.cmake)
