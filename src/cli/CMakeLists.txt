find_package(CLI11 2.4 REQUIRED)

add_executable(mezzo_cli
  arguments.cc
  commands.cc
  comparison_table.cc
  main.cc
  option_values.cc
  progress_bar.cc
  terminal.cc)
set_target_properties(mezzo_cli PROPERTIES OUTPUT_NAME mezzo)
target_include_directories(mezzo_cli PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(mezzo_cli PRIVATE MEZZO_VERSION="${PROJECT_VERSION}")
target_link_libraries(mezzo_cli PRIVATE mezzo_deploy mezzo_tune mezzo_onnx mezzo_report mezzo_core CLI11::CLI11)
mezzo_set_warnings(mezzo_cli)

find_package(mimalloc CONFIG)
if(mimalloc_FOUND)
  target_sources(mezzo_cli PRIVATE allocator.cc)
  target_link_libraries(mezzo_cli PRIVATE mimalloc)
endif()

# In a Python environment the program lies among the scripts, and its libraries in the package.
if(SKBUILD)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import os, sysconfig as s; print(os.path.relpath(s.get_path('platlib'), s.get_path('scripts')))"
    OUTPUT_VARIABLE packages OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  # A wheel may go elsewhere than it was built: a venv, Fedora's or Debian's layout, or --target.
  set(python python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR})
  set(libraries ${packages} ../lib/${python}/site-packages ../lib64/${python}/site-packages
    ../lib/${python}/dist-packages ../lib/python3/dist-packages ..)
  list(REMOVE_DUPLICATES libraries)
  list(TRANSFORM libraries APPEND /mezzo)
  set(programs ${SKBUILD_SCRIPTS_DIR})
else()
  include(GNUInstallDirs)
  set(programs ${CMAKE_INSTALL_BINDIR})
  cmake_path(ABSOLUTE_PATH MEZZO_LIBRARY_DIR BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX}
    OUTPUT_VARIABLE libraries)
  cmake_path(RELATIVE_PATH libraries BASE_DIRECTORY ${CMAKE_INSTALL_FULL_BINDIR})
endif()
list(TRANSFORM libraries PREPEND $ORIGIN/)
set_target_properties(mezzo_cli PROPERTIES
  INSTALL_RPATH "${libraries}" INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS mezzo_cli RUNTIME DESTINATION ${programs})
