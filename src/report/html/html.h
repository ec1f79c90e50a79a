#pragma once

// Markup that keeps users' text as text: whatever is not already Html is escaped on its way in.

#include <format>
#include <string>
#include <string_view>
#include <utility>

namespace mezzo::report {

struct Html {
  std::string markup;

  Html& operator+=(const Html& more) {
    markup += more.markup;
    return *this;
  }
};

// Safe between tags and in a quoted attribute. See also printable().
std::string as_markup(std::string_view text);

inline std::string_view as_markup(const Html& html) { return html.markup; }
inline double as_markup(double number) { return number; }

// Like std::format: html("<td>{}</td>", name).
template <class... Parts>
Html html(std::format_string<decltype(as_markup(std::declval<const Parts&>()))...> markup,
          const Parts&... parts) {
  return {std::format(markup, as_markup(parts)...)};
}

}  // namespace mezzo::report
