find_package(Boost 1.70 CONFIG REQUIRED COMPONENTS context)

# Kernels are compiled at run time, with flags that only GCC has.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  set(kernel_compiler "${CMAKE_CXX_COMPILER}")
else()
  find_program(TREADLE_GXX g++ REQUIRED)
  set(kernel_compiler "${TREADLE_GXX}")
endif()

# The kernel cache knows a compiler by its file's build ID. With the stand-in headers inside the
# library, changing one of them retires every cached kernel.
file(GLOB_RECURSE stand_ins CONFIGURE_DEPENDS device/*.h device/*.cuh)
set(embedded_stand_ins ${CMAKE_CURRENT_BINARY_DIR}/embedded_stand_ins.cpp)
set(embed ${PROJECT_SOURCE_DIR}/cmake/embed_kernels.cmake)
add_custom_command(
  OUTPUT ${embedded_stand_ins}
  COMMAND ${CMAKE_COMMAND} -DROOT=${CMAKE_CURRENT_SOURCE_DIR}/device "-DFILES=${stand_ins}"
          -DOUTPUT=${embedded_stand_ins} -P ${embed}
  DEPENDS ${stand_ins} ${embed}
  COMMENT "Embedding the emulator's tile layer"
  VERBATIM)
set_source_files_properties(${embedded_stand_ins} PROPERTIES COMPILE_OPTIONS -fvisibility=hidden)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(treadle_emulator SHARED ${sources} ${embedded_stand_ins})
target_include_directories(treadle_emulator PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(treadle_emulator PRIVATE TREADLE_EMULATOR_COMPILER="${kernel_compiler}")
# Every test of a kernel waits for this code, so it is optimised in every build type.
target_compile_options(treadle_emulator PRIVATE -O3 -fno-semantic-interposition)
# A real driver in the same process must not capture the emulator's calls to itself.
target_link_options(treadle_emulator PRIVATE LINKER:-Bsymbolic-functions LINKER:--build-id)
target_link_libraries(treadle_emulator PRIVATE Boost::context ${CMAKE_DL_LIBS})
