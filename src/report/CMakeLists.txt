find_package(nlohmann_json 3.11 REQUIRED)

file(READ page.css PAGE_STYLE)
file(READ page.js PAGE_SCRIPT)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page.css page.js)
configure_file(page_assets.cc.in page_assets.cc @ONLY)

mezzo_add_library(report
  charts.cc
  digest.cc
  document.cc
  figures.cc
  html.cc
  json_reader.cc
  json_writer.cc
  onnx_page.cc
  page.cc
  printable.cc
  summary.cc
  ${CMAKE_CURRENT_BINARY_DIR}/page_assets.cc)
target_link_libraries(mezzo_report PUBLIC mezzo_core PRIVATE nlohmann_json::nlohmann_json)
