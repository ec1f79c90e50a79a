#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "mezzo/dtype.h"

namespace mezzo {

struct PolicyChanges;

// Which ops run in which type: the built-in policy, with changes. Immutable and cheap to copy.
class Policy {
 public:
  Policy();

  // Both throw InputError with the line and a suggestion. `load` throws
  // std::filesystem::filesystem_error if it cannot read the file.
  static Policy load(const std::filesystem::path& path);
  static Policy parse(std::string_view toml);

  // Writes the changes, atomically.
  void save(const std::filesystem::path& path) const;

  // The class of an op or a family at the module path `scope`, and the reason for it.
  [[nodiscard]] std::string explain(std::string_view op, Dtype dtype,
                                    std::string_view scope = {}) const;

  bool operator==(const Policy& other) const;

  // For mezzo's own libraries; PolicyChanges is not part of the interface.
  explicit Policy(std::shared_ptr<const PolicyChanges> changes);
  [[nodiscard]] const std::shared_ptr<const PolicyChanges>& changes() const { return changes_; }

 private:
  std::shared_ptr<const PolicyChanges> changes_;
};

}  // namespace mezzo
