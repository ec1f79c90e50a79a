// A panel is a few neighbouring channels in fp32, with one row of them for each pixel or tap.

#if defined(MEZZO_KERNELS_PANELS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MEZZO_KERNELS_PANELS_INL_H
#undef MEZZO_KERNELS_PANELS_INL_H
#else
#define MEZZO_KERNELS_PANELS_INL_H
#endif

#include "kernels/conv/images.h"
#include "kernels/rows-inl.h"
#include "kernels/spans.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {

inline constexpr size_t kPanel = 2 * kLanes;

// Transposing works on squares of four, so a panel needs room for this many rows.
constexpr size_t panel_size(size_t rows) { return divide_up(rows, 4) * 4 * kPanel; }

// One contiguous line for each channel of a panel, or for its first few.
struct Lines {
  Dtype dtype;
  size_t offset;
  size_t stride;
  size_t count;
  size_t length;
};

inline constexpr size_t kLinePiece = 144;

// The channels without a line are zero.
inline void gather_lines(const void* data, const Lines& lines, float* panel) {
  alignas(64) std::array<float, kPanel * kLinePiece> pieces = {};
  for (size_t begin = 0; begin < lines.length; begin += kLinePiece) {
    const size_t length = std::min(kLinePiece, lines.length - begin);
    for (size_t i = 0; i < lines.count; ++i) {
      widen(lines.dtype, data, lines.offset + (i * lines.stride) + begin, 1, length,
            &pieces[i * kLinePiece]);
    }
    for (size_t j = 0; j < length; j += 4) {
      for (size_t i = 0; i < kPanel; i += 4) {
        transpose_square(&pieces[(i * kLinePiece) + j], kLinePiece,
                         panel + ((begin + j) * kPanel) + i, kPanel);
      }
    }
  }
}

// With `adds`, to lines in fp32.
inline void scatter_lines(const float* panel, const Lines& lines, void* data, bool adds = false) {
  alignas(64) std::array<float, kPanel * kLinePiece> pieces;
  for (size_t begin = 0; begin < lines.length; begin += kLinePiece) {
    const size_t length = std::min(kLinePiece, lines.length - begin);
    for (size_t j = 0; j < length; j += 4) {
      for (size_t i = 0; i < kPanel; i += 4) {
        transpose_square(panel + ((begin + j) * kPanel) + i, kPanel, &pieces[(i * kLinePiece) + j],
                         kLinePiece);
      }
    }
    for (size_t i = 0; i < lines.count; ++i) {
      const size_t offset = lines.offset + (i * lines.stride) + begin;
      float* piece = &pieces[i * kLinePiece];
      if (adds) {
        for (size_t j = 0; j < length; ++j) piece[j] += static_cast<float*>(data)[offset + j];
      }
      narrow(piece, length, lines.dtype, data, offset);
    }
  }
}

// Some rows of one image, from `channel` on.
struct Patch {
  size_t image;
  size_t channel;
  size_t row;
  size_t rows;
};

template <class Pointer>
Lines lines_of(const DenseImages<Pointer>& images, const Patch& patch) {
  return {.dtype = images.dtype,
          .offset = images.offset(patch.image, patch.channel, patch.row * images.width),
          .stride = images.pixels(),
          .count = std::min(kPanel, images.channels - patch.channel),
          .length = patch.rows * images.width};
}

inline void load_patch(const Images& images, const Patch& patch, float* panel) {
  const Lines lines = lines_of(images, patch);
  if (!images.channels_last) {
    gather_lines(images.data, lines, panel);
    return;
  }
  for (size_t i = 0; i < lines.length; ++i, panel += kPanel) {
    widen(images.dtype, images.data, lines.offset + (i * images.channels), 1, lines.count, panel);
    std::fill(panel + lines.count, panel + kPanel, 0.0F);
  }
}

inline void store_patch(const float* panel, const Patch& patch, const WrittenImages& images) {
  const Lines lines = lines_of(images, patch);
  if (!images.channels_last) {
    scatter_lines(panel, lines, images.data);
    return;
  }
  for (size_t i = 0; i < lines.length; ++i, panel += kPanel) {
    narrow(panel, lines.count, images.dtype, images.data, lines.offset + (i * images.channels));
  }
}

}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
