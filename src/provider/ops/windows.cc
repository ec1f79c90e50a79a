#include "provider/ops/windows.h"

#include <algorithm>
#include <format>

#include "mezzo/error.h"

namespace mezzo::provider {
namespace {

// 0 if `a` is not positive.
std::int64_t steps_to_pass(std::int64_t a, std::int64_t step) {
  if (a <= 0) return 0;
  return step == 1 ? a : (a + step - 1) / step;
}

void require_fit(const std::vector<std::int64_t>& list, const char* name, std::size_t size,
                 std::int64_t least, const Shape& input) {
  constexpr std::int64_t kMost = std::int64_t{1} << 30;
  const auto in_range = [&](std::int64_t number) { return number >= least && number < kMost; };
  if (list.empty() || (list.size() == size && std::ranges::all_of(list, in_range))) return;
  throw InputError(std::format("an input of shape {} needs {} of {} numbers, each at least {}",
                               text_of(input), name, size, least));
}

// Sets the padding and the size of the output. False if the window does not fit.
bool lay_out(const Sliding& sliding, Slide& slide) {
  const std::int64_t reach = ((slide.taps - 1) * slide.dilation) + 1;
  if (sliding.auto_pad.starts_with("SAME")) {
    slide.output = steps_to_pass(slide.input, slide.stride);
    const std::int64_t total =
        std::max<std::int64_t>(0, ((slide.output - 1) * slide.stride) + reach - slide.input);
    slide.before = (total + (sliding.auto_pad == "SAME_LOWER" ? 1 : 0)) / 2;
    slide.after = total - slide.before;
    return true;
  }
  if (sliding.auto_pad == "VALID") slide.before = slide.after = 0;
  const std::int64_t room =
      slide.before + slide.input + slide.after - reach + (sliding.ceil_mode ? slide.stride - 1 : 0);
  slide.output = (room / slide.stride) + 1;
  if (sliding.ceil_mode && (slide.output - 1) * slide.stride >= slide.before + slide.input) {
    --slide.output;
  }
  return room >= 0;
}

}  // namespace

std::vector<Slide> slides_of(const Sliding& sliding, const Shape& input) {
  if (input.size() < 3 || sliding.kernel.size() + 2 != input.size()) {
    throw InputError(std::format("a window of {} dimensions does not fit an input of shape {}",
                                 sliding.kernel.size(), text_of(input)));
  }
  const std::size_t rank = sliding.kernel.size();
  require_fit(sliding.kernel, "a window", rank, 1, input);
  require_fit(sliding.strides, "strides", rank, 1, input);
  require_fit(sliding.dilations, "dilations", rank, 1, input);
  require_fit(sliding.pads, "pads", 2 * rank, 0, input);
  std::vector<Slide> slides;
  for (std::size_t i = 0; i < rank; ++i) {
    Slide& slide =
        slides.emplace_back(Slide{.input = static_cast<std::int64_t>(input[i + 2]),
                                  .taps = sliding.kernel[i],
                                  .stride = sliding.strides.empty() ? 1 : sliding.strides[i],
                                  .dilation = sliding.dilations.empty() ? 1 : sliding.dilations[i],
                                  .before = sliding.pads.empty() ? 0 : sliding.pads[i],
                                  .after = sliding.pads.empty() ? 0 : sliding.pads[rank + i]});
    if (!lay_out(sliding, slide)) {
      throw InputError(std::format("an input of shape {} is smaller than the window along axis {}",
                                   text_of(input), i + 2));
    }
  }
  return slides;
}

Window::Window(const std::vector<Slide>& slides, std::size_t pixel)
    : slides_(slides), image_(static_cast<std::int64_t>(pixel)), position_(slides.size()) {
  for (std::size_t i = slides.size(); i-- > 0; image_ /= slides[i].output) {
    position_[i] = image_ % slides[i].output;
  }
  find_lines();
  find_taps();
}

void Window::advance() {
  std::size_t axis = slides_.size();
  while (axis > 0 && ++position_[axis - 1] == slides_[axis - 1].output) position_[--axis] = 0;
  if (axis == 0) ++image_;
  if (axis < slides_.size()) find_lines();
  find_taps();
}

std::size_t Window::padded_size() const {
  std::size_t size = 1;
  for (std::size_t i = 0; i < slides_.size(); ++i) {
    const Slide& slide = slides_[i];
    const std::int64_t room =
        slide.before + slide.input + slide.after - (position_[i] * slide.stride);
    size *= std::min(slide.taps, steps_to_pass(room, slide.dilation));
  }
  return size;
}

// Each axis turns every line so far into one for each of its taps.
void Window::find_lines() {
  lines_.assign(1, image_);
  for (std::size_t i = 0; i + 1 < slides_.size(); ++i) {
    const Slide& slide = slides_[i];
    const std::int64_t count = std::ssize(lines_) * slide.taps;
    lines_.resize(count);
    for (std::int64_t j = count; j-- > 0;) {
      const std::int64_t outer = lines_[j / slide.taps];
      const std::int64_t at =
          (position_[i] * slide.stride) - slide.before + (j % slide.taps * slide.dilation);
      const bool inside = outer != kPadding && at >= 0 && at < slide.input;
      lines_[j] = inside ? (outer * slide.input) + at : kPadding;
    }
  }
  for (std::int64_t& line : lines_) line *= line == kPadding ? 1 : slides_.back().input;
}

void Window::find_taps() {
  const Slide& slide = slides_.back();
  start_ = (position_.back() * slide.stride) - slide.before;
  end_ = std::min(slide.taps, steps_to_pass(slide.input - start_, slide.dilation));
  begin_ = std::min(end_, steps_to_pass(-start_, slide.dilation));
}

}  // namespace mezzo::provider
