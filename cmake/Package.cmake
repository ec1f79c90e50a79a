# Installs the headers, and what `find_package(mezzo)` reads.

include(CMakePackageConfigHelpers)

install(DIRECTORY include/mezzo DESTINATION ${MEZZO_INCLUDE_DIR})
install(EXPORT mezzo NAMESPACE mezzo:: FILE mezzo-targets.cmake DESTINATION ${MEZZO_CMAKE_DIR})
configure_file(cmake/mezzo-config.cmake.in package/mezzo-config.cmake @ONLY)
configure_file(cmake/mezzo-libtorch.cmake package/mezzo-libtorch.cmake COPYONLY)
# A program written against one release works with every later one.
write_basic_package_version_file(package/mezzo-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${MEZZO_CMAKE_DIR})
