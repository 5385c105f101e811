# What keeps a build short. It applies to targets that exist, so it is included last.

function(treadle_list_targets folder result)
  get_directory_property(targets DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
  get_directory_property(children DIRECTORY ${folder} SUBDIRECTORIES)
  foreach(child IN LISTS children)
    treadle_list_targets(${child} below)
    list(APPEND targets ${below})
  endforeach()
  set(${result} ${targets} PARENT_SCOPE)
endfunction()

set(treadle_common_headers
  <algorithm> <array> <atomic> <cmath> <functional> <locale> <map> <memory> <mutex> <numeric>
  <optional> <set> <span> <sstream> <string> <string_view> <variant> <vector>)

# A precompiled header costs about as much as it saves in three or four sources.
function(treadle_precompile target)
  get_target_property(sources ${target} SOURCES)
  list(LENGTH sources count)
  get_target_property(is_joined ${target} UNITY_BUILD)
  if(count GREATER 3 AND NOT is_joined)
    target_precompile_headers(${target} PRIVATE ${treadle_common_headers} ${ARGN})
  endif()
endfunction()

# Compiles a target's sources in groups, so that the templates they share are instantiated and
# optimised once for each group.
function(treadle_join target)
  get_target_property(folder ${target} SOURCE_DIR)
  get_target_property(sources ${target} SOURCES)
  get_target_property(is_joined ${target} UNITY_BUILD)
  set(written "")
  set(generated "")
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${folder})
    get_source_file_property(is_generated ${source} TARGET_DIRECTORY ${target} GENERATED)
    if(is_generated)
      list(APPEND generated ${source})
    else()
      list(APPEND written ${source})
    endif()
  endforeach()
  list(LENGTH written count)
  if(count LESS 2 OR is_joined OR NOT Python_Interpreter_FOUND)
    return()
  endif()

  execute_process(COMMAND ${Python_EXECUTABLE} -IS ${PROJECT_SOURCE_DIR}/tools/join.py ${written}
                  OUTPUT_VARIABLE output COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "[^\n]+" groups "${output}")
  set(ordered "")
  foreach(line IN LISTS groups)
    string(REPLACE "\t" ";" group "${line}")
    list(POP_FRONT group name)
    list(APPEND ordered ${group})
    if(group MATCHES ";")
      set_source_files_properties(${group} TARGET_DIRECTORY ${target}
                                  PROPERTIES UNITY_GROUP ${name})
    endif()
  endforeach()
  set_property(TARGET ${target} PROPERTY SOURCES ${ordered} ${generated})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
endfunction()

# The arguments after the target are options of compile_joined.py.
function(treadle_set_launcher target)
  if(Python_Interpreter_FOUND)
    set_property(TARGET ${target} PROPERTY CXX_COMPILER_LAUNCHER
      ${Python_EXECUTABLE} -IS ${PROJECT_SOURCE_DIR}/tools/compile_joined.py
      ${ARGN} ${CMAKE_CXX_COMPILER} ${CMAKE_CXX_COMPILER_LAUNCHER})
  endif()
endfunction()

if(TREADLE_QUICK_BUILD)
  find_package(Python 3.10 COMPONENTS Interpreter)
  # Tests link engine lists of their own in place of this file's.
  set_source_files_properties(src/engines/list.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endif()
treadle_list_targets(${PROJECT_SOURCE_DIR} targets)

# One precompiled header serves all the tests that are not optimised.
if(TREADLE_QUICK_BUILD AND TREADLE_BUILD_TESTS)
  file(CONFIGURE OUTPUT generated/empty.cpp CONTENT "")
  add_library(treadle_test_headers OBJECT ${PROJECT_BINARY_DIR}/generated/empty.cpp)
  target_link_libraries(treadle_test_headers PRIVATE GTest::gmock)
  target_compile_options(treadle_test_headers PRIVATE -O0)
  target_precompile_headers(treadle_test_headers PRIVATE
    ${treadle_common_headers} <filesystem> <fstream> <random> <thread> <gmock/gmock.h>)
  if(TREADLE_TEST_CLANG)
    set(clang_option --clang=${TREADLE_TEST_CLANG})
    treadle_set_launcher(treadle_test_headers ${clang_option})
  endif()
endif()

foreach(target IN LISTS targets)
  get_target_property(type ${target} TYPE)
  get_target_property(libraries ${target} LINK_LIBRARIES)
  get_target_property(standard ${target} CXX_STANDARD)
  if(type MATCHES "INTERFACE_LIBRARY|UTILITY")
    continue()
  endif()

  set(is_test FALSE)
  if(libraries MATCHES "GTest::|treadle_test_support|treadle_tile_harness")
    set(is_test TRUE)
  endif()
  # GoogleTest's templates are slow to optimise, and only the CPU engine's tests compute much.
  if(target STREQUAL "treadle_cpu_tests")
    target_compile_options(${target} PRIVATE -O1)
  elseif(is_test)
    target_compile_options(${target} PRIVATE -O0)
  endif()

  set(options ${TREADLE_HOST_OPTIMIZATION})
  if(NOT TREADLE_QUICK_BUILD)
    continue()
  elseif(target MATCHES "^(treadle_emulator|nanobind-static)$")
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  elseif(target STREQUAL "treadle_python")
    treadle_precompile(${target} <nanobind/nanobind.h> include/treadle/graph.h
                       include/treadle/plan.h src/support/text.h)
  elseif(target STREQUAL "treadle")
    treadle_precompile(${target} src/engines/engine.h src/engines/knobs.h src/runtime/kernel.h
                       src/support/text.h)
  elseif(target STREQUAL "treadle_cpu_tests")
    treadle_precompile(${target} <random> <gtest/gtest.h>)
  elseif(is_test AND standard EQUAL CMAKE_CXX_STANDARD)
    target_precompile_headers(${target} REUSE_FROM treadle_test_headers)
    set(options ${clang_option})
  else()
    treadle_precompile(${target})
  endif()
  treadle_join(${target})
  if(NOT target STREQUAL "treadle_emulator")
    treadle_set_launcher(${target} ${options})
  endif()
endforeach()
