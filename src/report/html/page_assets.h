#pragma once

// page.css and page.js, compiled in.

#include <string_view>

namespace mezzo::report {

std::string_view page_style();
std::string_view page_script();

}  // namespace mezzo::report
