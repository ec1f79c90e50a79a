#include "kernels/conv/bands.h"

#include <algorithm>
#include <utility>

#include "kernels/conv/filters.h"
#include "kernels/gemm/packed.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/conv/bands.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "kernels/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {
namespace {

using std::uint16_t;

constexpr hn::ScalableTag<uint16_t> kHalves;
constexpr size_t kHalfLanes = hn::MaxLanes(kHalves);

// Each function here may write zeros past its end, where the next one starts.
HWY_INLINE void clear(uint16_t* to, size_t count) {
  for (size_t i = 0; i < count; i += kHalfLanes) hn::StoreU(hn::Zero(kHalves), kHalves, to + i);
}

// Writes `count` elements that lie `step` apart, and then zeros up to `length`.
HWY_INLINE void copy_line(const uint16_t* from, size_t step, size_t count, uint16_t* to,
                          size_t length) {
  size_t i = 0;
  if (step == 1) {
    for (; i < count; i += kHalfLanes) {
      hn::StoreU(hn::LoadN(kHalves, from + i, count - i), kHalves, to + i);
    }
  } else if (step == 2) {
    for (const size_t span = (2 * count) - 1; i < count; i += kHalfLanes) {
      const size_t half = std::min(span, (2 * i) + kHalfLanes);
      hn::StoreU(hn::ConcatEven(kHalves, hn::LoadN(kHalves, from + half, span - half),
                                hn::LoadN(kHalves, from + (2 * i), span - (2 * i))),
                 kHalves, to + i);
    }
  } else {
    for (; i < count; ++i) to[i] = from[i * step];
  }
  if (i < length) clear(to + i, length - i);
}

// Rows as wide as the input's are one copy, in which the padding is then cleared.
HWY_INLINE void copy_together(const uint16_t* from, size_t rows, const Reach& across,
                              uint16_t* to) {
  const size_t length = across.outputs;
  const size_t count = ((rows - 1) * length) + across.count;
  clear(to, across.begin);
  to += across.begin;
  copy_line(from, 1, count, to, (rows * length) - across.begin);
  for (size_t column = across.count; column < length; ++column) {
    for (size_t i = column; i < count; i += length) to[i] = 0;
  }
}

void copy_rows(const Images& input, const Band& band, size_t channel, const Reach down,
               const Reach across, uint16_t* to) {
  const size_t length = across.outputs;
  const size_t width = band.images * length;
  uint16_t* const end = to + (down.outputs * width);
  if (down.count > 0 && across.count > 0) {
    clear(to, down.begin * width);
    to += down.begin * width;
    const uint16_t* from =
        static_cast<const uint16_t*>(input.data) +
        input.offset(band.image, channel, (down.source * input.width) + across.source);
    const size_t images = band.images;
    const size_t image_stride = input.offset(1, 0, 0);
    const size_t row_stride = down.step * input.width;
    if (images == 1 && across.step == 1 && row_stride == length) {
      copy_together(from, down.count, across, to);
      to += down.count * width;
    } else {
      for (size_t row = 0; row < down.count; ++row, from += row_stride) {
        for (size_t image = 0; image < images; ++image, to += length) {
          clear(to, across.begin);
          copy_line(from + (image * image_stride), across.step, across.count, to + across.begin,
                    length - across.begin);
        }
      }
    }
  }
  clear(to, end + 1 - to);
}

void write_band(const float* sums, float bias, const Band& band, const Walk& down,
                const Walk& across, uint16_t* to, const WrittenImages& output) {
  const auto round = [=](void* rounded) HWY_ATTR {
    for_each_vector(0, band.pixels, [=](auto at) HWY_ATTR {
      Bf16::store(hn::Add(Fp32::load(sums, at), splat(bias)), rounded, at);
    });
  };
  to += ((down.first + (band.row * down.gap)) * output.width) + across.first;
  if (band.images == 1 && down.gap == 1 && across.gap == 1) {
    round(to);
    return;
  }
  const size_t length = across.outputs;
  const size_t gap = across.gap;
  Scratch scratch;
  auto* line = reinterpret_cast<uint16_t*>(scratch.floats(band.pixels));
  round(line);
  for (size_t row = 0; row < band.rows; ++row) {
    for (size_t image = 0; image < band.images; ++image, line += length) {
      uint16_t* place = to + output.offset(image, 0, row * down.gap * output.width);
      for (size_t i = 0; gap > 1 && i < length; ++i) place[i * gap] = line[i];
      for (size_t i = 0; gap == 1 && i < length; i += kHalfLanes) {
        hn::StoreN(hn::LoadN(kHalves, line + i, length - i), kHalves, place + i, length - i);
      }
    }
  }
}

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {
namespace {

HWY_EXPORT(copy_rows);
HWY_EXPORT(write_band);

// Enough to repay the rows that two bands share, and few enough for the L2 cache.
constexpr size_t kBandPixels = 512;

// The size of equal parts of `count` that have at most `most`, or else one.
size_t even_part(size_t count, size_t most) {
  return divide_up(count, divide_up(count, std::max<size_t>(most, 1)));
}

// A band's part of a channel is too short for the hardware's prefetcher.
void fetch_rows(const auto& images, const Band& band, size_t channel, const Reach& down) {
  constexpr size_t kLine = 32;
  const size_t pieces = down.step == 1 ? 1 : down.count;
  const size_t length = (down.step == 1 ? down.count : 1) * images.width;
  for (size_t image = band.image; image < band.image + band.images; ++image) {
    for (size_t piece = 0; piece < pieces; ++piece) {
      const auto* from =
          static_cast<const std::uint16_t*>(images.data) +
          images.offset(image, channel, (down.source + (piece * down.step)) * images.width);
      for (size_t i = 0; i < length; i += kLine) hwy::Prefetch(from + i);
    }
  }
}

}  // namespace

Bands::Bands(Walk down, Walk across, size_t images)
    : down_(std::move(down)),
      across_(std::move(across)),
      all_images_(images),
      images_(even_part(images, kBandPixels / (down_.outputs * across_.outputs))),
      rows_(even_part(down_.outputs, kBandPixels / across_.outputs)) {
  const auto step = static_cast<std::ptrdiff_t>(down_.step);
  for (const std::ptrdiff_t offset : down_.offsets) {
    std::ptrdiff_t least = offset;
    for (const std::ptrdiff_t other : down_.offsets) {
      if ((other - offset) % step == 0) least = std::min(least, other);
    }
    auto phase = std::ranges::find(phases_, least, &Phase::offset);
    if (phase == phases_.end()) phase = phases_.insert(phase, {.offset = least, .more_rows = 0});
    const auto row = static_cast<size_t>((offset - least) / step);
    phase->more_rows = std::max(phase->more_rows, row);
    taps_down_.push_back({.phase = static_cast<size_t>(phase - phases_.begin()), .row = row});
  }
}

size_t Bands::count() const {
  return divide_up(all_images_, images_) * divide_up(down_.outputs, rows_);
}

Band Bands::operator[](size_t index) const {
  const size_t down = divide_up(down_.outputs, rows_);
  const size_t image = index / down * images_;
  const size_t row = index % down * rows_;
  const size_t images = std::min(images_, all_images_ - image);
  const size_t rows = std::min(rows_, down_.outputs - row);
  return {.image = image,
          .images = images,
          .row = row,
          .rows = rows,
          .pixels = images * rows * across_.outputs};
}

size_t Bands::room(size_t channels) const {
  size_t rows = 0;
  for (const Phase& phase : phases_) rows += rows_ + phase.more_rows;
  return (channels * across_.offsets.size() * rows * images_ * across_.outputs) + kPanelColumns;
}

void Bands::unfold(const Images& input, const Band& band, size_t channel, size_t channels,
                   std::uint16_t* to, size_t* starts) const {
  const size_t width = band.images * across_.outputs;
  std::vector<Reach> downs;
  std::vector<Reach> acrosses;
  downs.reserve(phases_.size());
  acrosses.reserve(across_.offsets.size());
  for (const Phase& phase : phases_) {
    downs.emplace_back(static_cast<std::ptrdiff_t>(band.row * down_.step) + phase.offset,
                       down_.step, input.height, band.rows + phase.more_rows);
  }
  for (const std::ptrdiff_t offset : across_.offsets) {
    acrosses.emplace_back(offset, across_.step, input.width, across_.outputs);
  }
  constexpr size_t kAhead = 2;
  size_t end = 0;
  for (size_t i = 0; i < channels; ++i, starts += taps()) {
    for (size_t phase = 0; phase < downs.size(); ++phase) {
      if (i + kAhead < channels) fetch_rows(input, band, channel + i + kAhead, downs[phase]);
      for (size_t x = 0; x < acrosses.size(); ++x, end += downs[phase].outputs * width) {
        HWY_DYNAMIC_DISPATCH(copy_rows)(input, band, channel + i, downs[phase], acrosses[x],
                                        to + end);
        for (size_t y = 0; y < taps_down_.size(); ++y) {
          const Tap tap = taps_down_[y];
          if (tap.phase == phase) starts[(y * acrosses.size()) + x] = end + (tap.row * width);
        }
      }
    }
  }
}

void Bands::fetch(const Band& band, size_t channel, const WrittenImages& output) const {
  const auto row = static_cast<std::ptrdiff_t>(down_.first + (band.row * down_.gap));
  fetch_rows(output, band, channel, {row, down_.gap, output.height, band.rows});
}

void Bands::write(const float* sums, float bias, const Band& band, size_t channel,
                  const WrittenImages& output) const {
  auto* to = static_cast<std::uint16_t*>(output.data) + output.offset(band.image, channel, 0);
  HWY_DYNAMIC_DISPATCH(write_band)(sums, bias, band, down_, across_, to, output);
}

}  // namespace mezzo::kernels
#endif
