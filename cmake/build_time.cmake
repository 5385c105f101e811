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

# A precompiled header costs about as much as it saves in three or four sources.
function(treadle_precompile target)
  get_target_property(sources ${target} SOURCES)
  list(LENGTH sources count)
  if(count GREATER 3)
    target_precompile_headers(${target} PRIVATE
      <algorithm> <array> <cmath> <functional> <locale> <map> <memory> <numeric> <optional>
      <sstream> <string> <string_view> <vector> ${ARGN})
  endif()
endfunction()

treadle_list_targets(${PROJECT_SOURCE_DIR} targets)
foreach(target IN LISTS targets)
  get_target_property(type ${target} TYPE)
  get_target_property(libraries ${target} LINK_LIBRARIES)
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

  if(NOT TREADLE_QUICK_BUILD)
    continue()
  elseif(target MATCHES "^(treadle_emulator|nanobind-static)$")
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  elseif(target STREQUAL "treadle_python")
    treadle_precompile(${target} <nanobind/nanobind.h>)
  elseif(is_test)
    treadle_precompile(${target} <random> <gmock/gmock.h>)
  else()
    treadle_precompile(${target})
  endif()
endforeach()
