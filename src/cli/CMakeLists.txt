find_package(CLI11 2.4 REQUIRED)

add_executable(mezzo_cli
  arguments.cc
  commands.cc
  main.cc
  option_values.cc
  progress_bar.cc
  terminal.cc)
set_target_properties(mezzo_cli PROPERTIES OUTPUT_NAME mezzo)
target_include_directories(mezzo_cli PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(mezzo_cli PRIVATE MEZZO_VERSION="${PROJECT_VERSION}")
target_link_libraries(mezzo_cli PRIVATE mezzo_tune mezzo_report mezzo_core CLI11::CLI11)
mezzo_set_warnings(mezzo_cli)
