file(READ html/page.css PAGE_STYLE)
file(READ html/page.js PAGE_SCRIPT)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS html/page.css html/page.js)
configure_file(html/page_assets.cc.in page_assets.cc @ONLY)

mezzo_add_library(report
  figures.cc
  printable.cc
  html/charts.cc
  html/diagnosis_page.cc
  html/html.cc
  html/page.cc
  ${CMAKE_CURRENT_BINARY_DIR}/page_assets.cc)
target_link_libraries(mezzo_report PUBLIC mezzo_core)

if(MEZZO_ONNX)
  find_package(nlohmann_json 3.11 REQUIRED)
  target_sources(mezzo_report PRIVATE
    digest.cc
    document.cc
    json_reader.cc
    json_writer.cc
    summary.cc
    html/onnx_page.cc)
  target_link_libraries(mezzo_report PRIVATE nlohmann_json::nlohmann_json)
endif()
