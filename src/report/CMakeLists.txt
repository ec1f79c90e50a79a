file(READ page.css PAGE_STYLE)
file(READ page.js PAGE_SCRIPT)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page.css page.js)
configure_file(page_assets.cc.in page_assets.cc @ONLY)

mezzo_add_library(report
  charts.cc
  diagnosis_page.cc
  figures.cc
  html.cc
  page.cc
  printable.cc
  ${CMAKE_CURRENT_BINARY_DIR}/page_assets.cc)
target_link_libraries(mezzo_report PUBLIC mezzo_core)

if(MEZZO_ONNX)
  find_package(nlohmann_json 3.11 REQUIRED)
  target_sources(mezzo_report PRIVATE
    digest.cc
    document.cc
    json_reader.cc
    json_writer.cc
    onnx_page.cc
    summary.cc)
  target_link_libraries(mezzo_report PRIVATE nlohmann_json::nlohmann_json)
endif()
