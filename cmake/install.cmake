# Installs the library and its headers, with what `find_package(treadle)` needs.
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/treadle)
install(TARGETS treadle EXPORT treadle-targets)
install(DIRECTORY include/treadle TYPE INCLUDE)
install(EXPORT treadle-targets NAMESPACE treadle:: DESTINATION ${package_folder})

write_basic_package_version_file(treadle-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/treadle-config.cmake ${PROJECT_BINARY_DIR}/treadle-config-version.cmake
        DESTINATION ${package_folder})
