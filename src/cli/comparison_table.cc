#include "cli/comparison_table.h"

#include <format>
#include <ranges>

#include "report/digest.h"
#include "report/figures.h"
#include "report/printable.h"

namespace mezzo::cli {
namespace {

using onnx::Performance;

std::string line(std::string_view name, std::string_view original, std::string_view converted,
                 std::string_view ratio) {
  std::string text = std::format("{:<18}{:>13}{:>13}{:>9}", name, original, converted, ratio);
  return text.erase(text.find_last_not_of(' ') + 1) + "\n";
}

std::string line(std::string_view name, double original, double converted, const auto& format) {
  const bool has_ratio = original > 0 && converted > 0;
  return line(name, format(original), format(converted),
              has_ratio ? std::format("{:.2f}x", converted / original) : "");
}

std::string milliseconds(double seconds) {
  return std::format("{:.{}f} ms", seconds * 1e3, seconds < 1e-3 ? 3 : 2);
}

std::string rate(double items) { return std::format("{:.{}f}/s", items, items < 100 ? 2 : 0); }

std::string bytes(double count) {
  return report::byte_size(std::max<std::int64_t>(static_cast<std::int64_t>(count), 0));
}

std::string heading(const onnx::Comparison& comparison) {
  constexpr std::size_t kMostShapes = 3;
  std::string shapes;
  for (const auto& [name, shape] : comparison.shapes | std::views::take(kMostShapes)) {
    shapes += (shapes.empty() ? " such as " : ", ") + report::printable(name) + "=";
    for (std::size_t i = 0; i < shape.size(); ++i) {
      shapes += std::format("{}{}", i == 0 ? "" : "x", shape[i]);
    }
    if (shape.empty()) shapes += "scalar";
  }
  return std::format("{} against {} in ONNX Runtime {}{},\non {}{}{}\n\n",
                     report::printable(comparison.converted.model),
                     report::printable(comparison.original.model), comparison.runtime_version,
                     comparison.provider == "mezzo" ? "" : " with " + comparison.provider,
                     report::counted(static_cast<std::int64_t>(comparison.samples),
                                     comparison.synthetic ? "synthetic sample" : "sample"),
                     shapes, comparison.shapes.size() > kMostShapes ? ", ..." : ".");
}

}  // namespace

std::string comparison_table(const onnx::Comparison& comparison) {
  const Performance& a = comparison.original;
  const Performance& b = comparison.converted;
  const auto size_line = [](const char* name, std::int64_t original, std::int64_t converted) {
    return line(name, static_cast<double>(original), static_cast<double>(converted), bytes);
  };
  std::string text = heading(comparison) + line("", "original", "converted", "ratio") +
                     line("latency, median", a.median_seconds, b.median_seconds, milliseconds) +
                     line("latency, 90%", a.slow_seconds, b.slow_seconds, milliseconds) +
                     line("throughput", a.items_per_second, b.items_per_second, rate);
  if (a.memory && b.memory) {
    text += size_line("memory, resident", a.memory->resident, b.memory->resident) +
            size_line("memory, peak", a.memory->peak, b.memory->peak);
  } else {
    text += line("memory", "unknown", "unknown", "");
  }
  return text + size_line("file", a.file_size, b.file_size) +
         line("error", "", report::scientific(comparison.error), "") +
         (comparison.plugin ? "\nIn mezzo's provider: " +
                                  report::printable(share_and_fallbacks(*comparison.plugin)) + ".\n"
                            : "");
}

}  // namespace mezzo::cli
