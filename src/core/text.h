#pragma once

// Matching names as people type them.

#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace mezzo {

std::string lowercase(std::string_view text);
std::string_view trim(std::string_view text);

// For other libraries' messages.
std::string first_line(std::string_view text);
std::string one_line(std::string_view text);

// `*` matches any run of characters and `?` any one.
bool glob_matches(std::string_view pattern, std::string_view text);
bool is_glob(std::string_view pattern);

// The candidate that `typed` is most likely a slip for, if any is close enough.
std::optional<std::string> closest(std::string_view typed, std::span<const std::string> candidates);

// `did you mean "x"?`, or the whole list of `candidates` if none is close.
std::string suggest(std::string_view typed, std::span<const std::string> candidates);

}  // namespace mezzo
