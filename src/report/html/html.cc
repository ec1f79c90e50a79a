#include "report/html/html.h"

#include "report/printable.h"

namespace mezzo::report {

std::string as_markup(std::string_view text) {
  std::string markup;
  markup.reserve(text.size());
  for (const char c : printable(text)) {
    switch (c) {
      case '&':
        markup += "&amp;";
        break;
      case '<':
        markup += "&lt;";
        break;
      case '>':
        markup += "&gt;";
        break;
      case '"':
        markup += "&quot;";
        break;
      case '\'':
        markup += "&#39;";
        break;
      default:
        markup += c;
    }
  }
  return markup;
}

}  // namespace mezzo::report
