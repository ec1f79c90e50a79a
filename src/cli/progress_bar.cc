#include "cli/progress_bar.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <format>
#include <iostream>
#include <string>
#include <string_view>

#include "report/figures.h"

namespace mezzo::cli {
namespace {

constexpr std::int64_t kBarWidth = 24;
constexpr std::string_view kEraseRest = "\x1b[K";

bool can_redraw() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing sets the environment.
  const char* terminal = std::getenv("TERM");
  return isatty(STDERR_FILENO) == 1 &&
         (terminal == nullptr || std::string_view(terminal) != "dumb");
}

// A line that wraps cannot be redrawn.
size_t longest_line() {
  winsize size{};
  const bool known = ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0;
  return (known ? size.ws_col : 80U) - 1U;
}

std::string which_run(const onnx::Progress& progress) {
  return std::format("run {} of {}{}", progress.run,
                     progress.most_runs > progress.run ? "at most " : "",
                     std::max(progress.most_runs, progress.run));
}

std::string best_so_far(const onnx::Progress& progress) {
  return progress.best_error ? ", best error " + report::scientific(*progress.best_error) : "";
}

std::string bar(const onnx::Progress& progress) {
  const std::int64_t filled = std::clamp<std::int64_t>(
      kBarWidth * progress.sample / std::max<std::int64_t>(progress.samples, 1), 0, kBarWidth);
  return std::format("[{:-<{}}] {}, sample {} of {}{}",
                     std::string(static_cast<size_t>(filled), '#'), kBarWidth, which_run(progress),
                     progress.sample, progress.samples, best_so_far(progress));
}

}  // namespace

ProgressBar::ProgressBar() : in_place_(can_redraw()) {}

ProgressBar::~ProgressBar() {
  if (drawn_) std::cerr << '\r' << kEraseRest;
}

void ProgressBar::show(const onnx::Progress& progress) {
  if (in_place_) {
    std::cerr << std::format("\r{}{}", bar(progress).substr(0, longest_line()), kEraseRest);
    drawn_ = true;
  } else if (progress.run != last_run_) {
    std::cerr << std::format("{}, on {}{}\n", which_run(progress),
                             report::counted(progress.samples, "sample"), best_so_far(progress));
  }
  last_run_ = progress.run;
}

}  // namespace mezzo::cli
