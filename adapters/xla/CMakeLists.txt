# The handler of treadle.jax, which the Python extension links. It needs no header of XLA's.
file(GLOB xla_sources CONFIGURE_DEPENDS *.cpp)
add_library(treadle_xla STATIC ${xla_sources})
set_target_properties(treadle_xla PROPERTIES POSITION_INDEPENDENT_CODE ON UNITY_BUILD ON
                      UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(treadle_xla PUBLIC treadle)
target_include_directories(treadle_xla PUBLIC ${PROJECT_SOURCE_DIR}/adapters PRIVATE ${PROJECT_SOURCE_DIR}/src)
