#pragma once

// Names in a model are arbitrary bytes. These make them fit to be shown.

#include <string>
#include <string_view>

namespace mezzo::report {

bool is_utf8(std::string_view text);

// One line of valid UTF-8. Control characters, marks that reorder text, and bytes that are not
// UTF-8 are spelled out: \n, \x1b, \u202e, \xff. Applying it twice changes nothing more.
std::string printable(std::string_view text);

// As printable, with "..." for the middle of a text that has more than `most` characters.
std::string abridged(std::string_view text, size_t most);

}  // namespace mezzo::report
