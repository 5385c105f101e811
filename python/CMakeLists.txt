# A development build takes the project's own environment, unless told otherwise.
if(NOT SKBUILD AND NOT DEFINED Python_EXECUTABLE AND EXISTS "${PROJECT_SOURCE_DIR}/.venv/bin/python")
  set(Python_EXECUTABLE "${PROJECT_SOURCE_DIR}/.venv/bin/python" CACHE FILEPATH "Python to build for")
endif()
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
             ${SKBUILD_SABI_COMPONENT})

execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT
  OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS bindings/*.cpp)
# Only `make wheel` asks for it: a build for one version of Python can use that version's shortcuts.
if(SKBUILD_SABI_COMPONENT)
  set(abi STABLE_ABI)
endif()
nanobind_add_module(treadle_python NOMINSIZE NB_SUPPRESS_WARNINGS ${abi} ${binding_sources})
set_target_properties(treadle_python PROPERTIES OUTPUT_NAME _core)
target_link_libraries(treadle_python PRIVATE treadle treadle::cudnn_frontend treadle_xla)
# It is ONNX Runtime's plugin as well.
target_link_libraries(treadle_python PRIVATE treadle_onnx)
# For what the public API leaves to its callers: memory, and the count of calls.
target_include_directories(treadle_python PRIVATE "${PROJECT_SOURCE_DIR}/src")
# Another copy of Treadle in the process must not be mixed with this one.
target_link_options(treadle_python PRIVATE "LINKER:--exclude-libs,ALL")

if(SKBUILD)
  install(TARGETS treadle_python LIBRARY DESTINATION treadle COMPONENT python)
else()
  set_target_properties(treadle_python PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}/treadle")
endif()
