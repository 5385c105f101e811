# treadle::cudnn_frontend gives <cudnn_frontend.h>. That includes <cudnn.h>, which comes from cuDNN
# itself or, for a program that needs only handles, from treadle::cudnn_stand_in.
file(GLOB cudnn_sources CONFIGURE_DEPENDS *.cpp)
add_library(treadle_cudnn_frontend STATIC ${cudnn_sources})
set_target_properties(treadle_cudnn_frontend PROPERTIES POSITION_INDEPENDENT_CODE ON UNITY_BUILD ON
                      UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(treadle_cudnn_frontend PUBLIC treadle)
target_include_directories(treadle_cudnn_frontend PRIVATE ${PROJECT_SOURCE_DIR}/src)
add_library(treadle_cudnn_stand_in INTERFACE)

# Each has a folder of its own, so that installing Treadle hides no header of NVIDIA's.
function(offer_headers name scope folder)
  set(installed ${CMAKE_INSTALL_INCLUDEDIR}/treadle/${name})
  add_library(treadle::${name} ALIAS treadle_${name})
  set_target_properties(treadle_${name} PROPERTIES EXPORT_NAME ${name})
  target_include_directories(treadle_${name} ${scope}
    $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/${folder}> $<INSTALL_INTERFACE:${installed}>)
  if(NOT SKBUILD)
    install(TARGETS treadle_${name} EXPORT treadle-targets)
    install(DIRECTORY ${folder}/ DESTINATION ${installed})
  endif()
endfunction()
offer_headers(cudnn_frontend PUBLIC include)
offer_headers(cudnn_stand_in INTERFACE stand_in)
