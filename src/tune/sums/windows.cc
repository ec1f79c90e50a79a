#include "tune/sums/windows.h"

#include <algorithm>

namespace mezzo::onnx {

Windows::Windows(const Node& node, std::span<const std::int64_t> input,
                 std::span<const std::int64_t> output, std::span<const std::int64_t> kernel)
    : transposed_(is_any_of(node, "ConvTranspose")) {
  const auto mode = attribute_of(node, "auto_pad");
  const bool upper = mode == ArgumentValue("SAME_UPPER");
  const bool implied =
      upper || mode == ArgumentValue("SAME_LOWER") || attribute_of(node, "output_shape");
  for (std::size_t i = input.size(); i-- > 0;) {
    const auto entry = [&](const char* name, std::int64_t absent) {
      const std::vector<std::int64_t> list = integers_of(node, name);
      return i < list.size() ? list[i] : absent;
    };
    Axis& axis = axes_.emplace_back(Axis{.input = input[i],
                                         .output = output[i],
                                         .kernel = kernel[i],
                                         .stride = entry("strides", 1),
                                         .dilation = entry("dilations", 1),
                                         .pad = entry("pads", 0)});
    if (!implied) continue;
    const std::int64_t span = ((axis.kernel - 1) * axis.dilation) + 1;
    const std::int64_t reach =
        (((transposed_ ? axis.input : axis.output) - 1) * axis.stride) + span;
    // A stride past the kernel gives a convolution negative padding, as in ONNX Runtime.
    const std::int64_t total = transposed_
                                   ? std::max(reach + entry("output_padding", 0) - axis.output, {})
                                   : reach - axis.input;
    axis.pad = (upper ? total : total + 1) / 2;
  }
}

std::int64_t Windows::place_on(const Axis& axis, std::int64_t result, std::int64_t tap) const {
  std::int64_t place = (result * axis.stride) + (tap * axis.dilation) - axis.pad;
  if (transposed_) {
    const std::int64_t spread = result + axis.pad - (tap * axis.dilation);
    place = spread % axis.stride == 0 ? spread / axis.stride : -1;
  }
  return place >= 0 && place < axis.input ? place : -1;
}

void Windows::places_for(std::int64_t result, std::span<std::int64_t> places) const {
  places[0] = 0;
  std::int64_t taps = 1;
  std::int64_t pitch = 1;
  for (const Axis& axis : axes_) {
    for (std::int64_t tap = axis.kernel - 1; tap >= 0; --tap) {
      const std::int64_t place = place_on(axis, result % axis.output, tap);
      for (std::int64_t inner = 0; inner < taps; ++inner) {
        places[(tap * taps) + inner] =
            place < 0 || places[inner] < 0 ? -1 : (place * pitch) + places[inner];
      }
    }
    result /= axis.output;
    taps *= axis.kernel;
    pitch *= axis.input;
  }
}

}  // namespace mezzo::onnx
