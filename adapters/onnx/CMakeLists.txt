# The ONNX Runtime plugin. The Python extension takes these objects in, and is then the plugin's
# library too. Programs in other languages load libtreadle_onnxruntime.so.
file(GLOB onnx_sources CONFIGURE_DEPENDS *.cpp)
add_library(treadle_onnx OBJECT ${onnx_sources})
set_target_properties(treadle_onnx PROPERTIES POSITION_INDEPENDENT_CODE ON UNITY_BUILD ON
                      UNITY_BUILD_BATCH_SIZE 0 CXX_VISIBILITY_PRESET hidden)
target_link_libraries(treadle_onnx PUBLIC treadle)
target_include_directories(treadle_onnx PRIVATE ${PROJECT_SOURCE_DIR}/src)
# It only hands over shapes and addresses, and this builds in half the time.
target_compile_options(treadle_onnx PRIVATE -O1)

if(NOT SKBUILD)
  add_library(treadle_onnxruntime MODULE)
  target_link_libraries(treadle_onnxruntime PRIVATE treadle_onnx)
  # The CPU engine's threads outlive the plugin's registration, so its code must stay loaded.
  target_link_options(treadle_onnxruntime PRIVATE LINKER:--exclude-libs,ALL LINKER:-z,nodelete)
  install(TARGETS treadle_onnxruntime LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
