find_package(tomlplusplus 3.3 REQUIRED)

set(policies ${PROJECT_SOURCE_DIR}/policies)
file(READ ${policies}/default.toml DEFAULT_POLICY)
file(READ ${policies}/ops.toml OP_TABLE)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
  ${policies}/default.toml ${policies}/ops.toml)
configure_file(embedded.cc.in embedded.cc @ONLY)

mezzo_add_library(core
  arena.cc
  decision.cc
  files.cc
  formats.cc
  loss_scaler.cc
  op_table.cc
  policy.cc
  policy_changes.cc
  text.cc
  weight_type.cc
  ${CMAKE_CURRENT_BINARY_DIR}/embedded.cc)
target_link_libraries(mezzo_core PRIVATE tomlplusplus::tomlplusplus)
