// The fused attention ops, spelled out. Like attention that a model spells out itself, they run a
// few rows of scores at a time, because a softmax and a product take lazy rows as streams.

#include <algorithm>
#include <array>
#include <cmath>
#include <format>
#include <limits>

#include "mezzo/error.h"
#include "provider/ops/integers.h"
#include "provider/ops/matmul.h"
#include "provider/ops/norms.h"
#include "provider/ops/product.h"
#include "provider/ops/rotary.h"

namespace mezzo::provider {
namespace {

using Do = kernels::Operation;

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// Each is [batch, heads, length, width]. Several heads of the queries may share keys and values.
struct Heads {
  Tensor queries;
  Tensor keys;
  Tensor values;

  [[nodiscard]] std::size_t length() const { return queries.shape[2]; }
  [[nodiscard]] std::size_t total() const { return keys.shape[2]; }
};

// The biases are added to the scores, and can be broadcast to [batch, heads, length, total].
Tensor attend(Call& call, Heads heads, const Tensors& biases) {
  for (const Tensor& bias : biases) call.planner.address(bias);
  Shape shape = heads.queries.shape;
  const std::size_t shared = std::max<std::size_t>(heads.keys.shape[1], 1);
  const Shape groups = {shared, shape[1] / shared};
  const float given = call.attributes.number("scale");
  const float scale = given != 0 ? given : 1 / std::sqrt(static_cast<float>(shape[3]));
  shape[3] = heads.total();
  Tensor scores = matmul(call.planner, unflattened(std::move(heads.queries), 1, groups),
                         with_axis(transposed(std::move(heads.keys)), 2));
  if (count_of(scores.shape) != count_of(shape))
    throw InputError("its queries and keys have different batches");
  scores = call.apply(Do::multiply, reshaped(call.planner, std::move(scores), shape), scale);
  if (const float cap = call.attributes.number("softcap"); cap > 0) {
    scores =
        call.apply(Do::multiply,
                   call.apply(Do::tanh, call.apply(Do::multiply, std::move(scores), 1 / cap)), cap);
  }
  for (const Tensor& bias : biases) scores = adjusted(call, Do::add, std::move(scores), bias);
  Tensor weights = normalized(call.planner, std::move(scores), trailing_axes(4, 3),
                              kernels::Normalization::softmax);
  shape[3] = heads.values.shape[3];
  Tensor result = matmul(call.planner, unflattened(std::move(weights), 1, groups),
                         with_axis(std::move(heads.values), 2));
  if (count_of(result.shape) != count_of(shape))
    throw InputError("its keys and values have different batches or heads");
  return retyped(call.planner, reshaped(call.planner, std::move(result), shape), call.types[0]);
}

Tensor bias_of(Call& call, Tensor is_seen, float otherwise) {
  return call.apply(Do::select, std::move(is_seen), 0.0F, otherwise);
}

// The first query has the position `first`, and each sees at most `window` keys if that is
// positive.
void add_causal_bias(Call& call, const Heads& heads, std::int64_t first, Tensors& biases,
                     std::int64_t window = 0) {
  const auto sees = [&](std::int64_t shift, Do comparison, bool swaps) {
    std::array operands = {positions(0, heads.total()),
                           with_axis(positions(first + shift, heads.length()), 1)};
    return bias_of(call,
                   call.apply(comparison, operands.at(swaps ? 1 : 0), operands.at(swaps ? 0 : 1)),
                   kMinusInfinity);
  };
  if (first + 1 < static_cast<std::int64_t>(heads.total()))
    biases.push_back(sees(0, Do::less_or_equal, false));
  if (window > 0) biases.push_back(sees(-window, Do::less, true));
}

// Puts the past keys and values, which are the inputs from `first` on, before the new ones.
void join_past(Call& call, Heads& heads, std::size_t first) {
  if (!call.has(first)) return;
  const auto join = [&](std::size_t index, Tensor& present) {
    if (!call.has(index) || call.inputs[index].rank() != 4)
      throw InputError("its past keys and values need 4 axes");
    Tensors parts;
    parts.push_back(call.take(index));
    parts.push_back(retyped(call.planner, std::move(present), parts[0].type));
    present = concatenated(call.planner, std::move(parts), 2);
  };
  join(first, heads.keys);
  join(first + 1, heads.values);
}

void give_with_present(Call& call, Tensor result, const Heads& heads) {
  call.give(std::move(result));
  call.give(heads.keys);
  call.give(heads.values);
}

// A mask that is too short hides the keys after it.
Tensor standard_mask(Call& call, std::size_t total) {
  Tensor mask = call.take(3);
  if (mask.type == Element::boolean) mask = bias_of(call, std::move(mask), kMinusInfinity);
  if (mask.rank() == 0 || mask.shape.back() >= total) return mask;
  Shape rest = mask.shape;
  rest.back() = total - rest.back();
  const std::size_t axis = mask.rank() - 1;
  const Tensor hidden =
      expanded(known_tensor(Element::fp32, {}, std::span(&kMinusInfinity, 1)), rest);
  return concatenated(call.planner, {retyped(call.planner, std::move(mask), Element::fp32), hidden},
                      axis);
}

// A query that sees none gives zeros.
Tensor sees_any_key(Call& call, const Tensors& biases) {
  Tensor sum = biases.size() == 1 ? biases[0] : call.apply(Do::add, biases[0], biases[1]);
  if (sum.rank() == 0) sum = with_axis(std::move(sum), 0);
  const Axes keys = trailing_axes(sum.rank(), sum.rank() - 1);
  Tensor most = reduced(call.planner, std::move(sum), keys, kernels::Reduction::max);
  return call.apply(Do::subtract, 1.0F, call.apply(Do::equal, std::move(most), kMinusInfinity));
}

void attention(Call& call) {
  const bool has_heads = call.inputs[0].rank() == 4;
  const std::int64_t shared = call.attributes.integer("kv_num_heads");
  Heads heads = {.queries = split_heads(call.take(0), call.attributes.integer("q_num_heads")),
                 .keys = split_heads(call.take(1), shared),
                 .values = split_heads(call.take(2), shared)};
  const std::size_t fresh = heads.total();
  join_past(call, heads, 4);
  Tensors biases;
  const bool is_masked = call.has(3);
  if (is_masked) biases.push_back(standard_mask(call, heads.total()));
  if (call.attributes.integer("is_causal") != 0)
    add_causal_bias(call, heads, static_cast<std::int64_t>(heads.total() - fresh), biases);
  Tensor result = attend(call, heads, biases);
  if (is_masked)
    result = call.apply(Do::select, sees_any_key(call, biases), std::move(result), 0.0F);
  give_with_present(
      call, has_heads ? std::move(result) : join_heads(call.planner, std::move(result)), heads);
}

// It has the length of each sequence, those and then their starts, or a 1 for each key that is
// seen.
Tensor padding_bias(Call& call, std::size_t index, const Heads& heads) {
  Tensor mask = converted(call.planner, call.take(index), Element::fp32);
  const std::size_t batch = heads.queries.shape[0];
  if (mask.shape == Shape{(3 * batch) + 2}) mask = sliced(std::move(mask), 0, 0, batch);
  if (mask.shape == Shape{batch} || mask.shape == Shape{2 * batch}) {
    const Tensor keys = positions(0, heads.total());
    const Tensor limits = with_axis(mask, 1);
    mask = call.apply(Do::less, keys, sliced(limits, 0, 0, batch));
    if (limits.shape[0] > batch)
      mask = call.apply(Do::multiply, std::move(mask),
                        call.apply(Do::less_or_equal, sliced(limits, 0, batch, batch), keys));
  } else if (mask.rank() != 2 && mask.rank() != 3) {
    throw InputError(std::format("it takes no mask of the shape {}", text_of(mask.shape)));
  }
  mask = bias_of(call, call.apply(Do::less, 0.0F, std::move(mask)),
                 call.attributes.number("mask_filter_value", -10000));
  while (mask.rank() < 4) mask = with_axis(std::move(mask), 1);
  return mask;
}

Tensor attend_with_masks(Call& call, const Heads& heads, std::size_t past, std::size_t padding,
                         std::size_t bias) {
  Tensors biases;
  if (call.has(padding)) biases.push_back(padding_bias(call, padding, heads));
  if (call.has(bias)) biases.push_back(call.take(bias));
  if (call.attributes.integer("unidirectional") != 0) {
    add_causal_bias(call, heads, static_cast<std::int64_t>(past), biases);
  }
  return join_heads(call.planner, attend(call, heads, biases));
}

// Cuts the last axis into three.
std::array<Tensor, 3> thirds_of(const Tensor& x, const Shape& sizes) {
  const std::size_t axis = x.rank() - 1;
  if (x.rank() == 0 || sizes.size() != 3 || sizes[0] > x.shape[axis] || sizes[1] > x.shape[axis] ||
      x.shape[axis] - sizes[0] - sizes[1] != sizes[2] || sizes[2] > x.shape[axis]) {
    throw InputError(std::format("the shape {} cannot be split into queries, keys and values of {}",
                                 text_of(x.shape), text_of(sizes)));
  }
  return {sliced(x, axis, 0, sizes[0]), sliced(x, axis, sizes[0], sizes[1]),
          sliced(x, axis, sizes[0] + sizes[1], sizes[2])};
}

void projected_attention(Call& call) {
  Tensor all = matmul(call.planner, call.take(0), call.take(1), call.pack(1));
  if (call.has(2)) all = adjusted(call, Do::add, std::move(all), call.take(2));
  all = retyped(call.planner, std::move(all), Element::bf16);
  const Attributes::List given = call.attributes.list("qkv_hidden_sizes");
  const auto [queries, keys, values] =
      thirds_of(all, given.empty() ? Shape(3, all.rank() == 0 ? 0 : all.shape.back() / 3)
                                   : Shape(given.begin(), given.end()));
  const std::int64_t count = call.attributes.integer("num_heads");
  call.give(attend_with_masks(call,
                              {.queries = split_heads(queries, count),
                               .keys = split_heads(keys, count),
                               .values = split_heads(values, count)},
                              0, 3, 5));
}

// Keys and values that come with their heads apart get no bias.
void multi_head_attention(Call& call) {
  const std::int64_t count = call.attributes.integer("num_heads");
  std::array parts = {call.take(0), call.take(1), call.take(2)};
  Shape widths;
  for (const Tensor& part : parts)
    widths.push_back(part.rank() == 4 ? part.shape[1] * part.shape[3]
                                      : split_heads(part, count).shape[3] * count);
  for (std::size_t i = 0; i < parts.size() && call.has(3); ++i) {
    if (parts.at(i).rank() == 4) continue;
    parts.at(i) = retyped(
        call.planner,
        adjusted(call, Do::add, std::move(parts.at(i)), thirds_of(call.inputs[3], widths).at(i)),
        Element::bf16);
  }
  Heads heads = {.queries = split_heads(parts[0], count),
                 .keys = split_heads(parts[1], count),
                 .values = split_heads(parts[2], count)};
  const std::size_t fresh = heads.total();
  join_past(call, heads, 6);
  give_with_present(call, attend_with_masks(call, heads, heads.total() - fresh, 4, 5), heads);
}

// The queries, keys and values of the new tokens, which may all lie in the first input.
Heads grouped_heads(Call& call) {
  const std::int64_t count = call.attributes.integer("num_heads");
  const std::int64_t shared = call.attributes.integer("kv_num_heads");
  if (call.has(1))
    return {.queries = split_heads(call.take(0), count),
            .keys = split_heads(call.take(1), shared),
            .values = split_heads(call.take(2), shared)};
  const Tensor all = split_heads(call.take(0), count > 0 && shared > 0 ? count + (2 * shared) : 0);
  const std::size_t first_key = count;
  return {.queries = sliced(all, 1, 0, count),
          .keys = sliced(all, 1, first_key, shared),
          .values = sliced(all, 1, first_key + shared, shared)};
}

// For `count` sequences from `first` on, which all have `past` tokens in the cache.
struct Sequences {
  std::size_t first;
  std::size_t count;
  std::size_t past;

  [[nodiscard]] Tensor of(const Tensor& x) const {
    return x.shape[0] == 1 ? x : sliced(x, 0, first, count);
  }
};

// Returns the part of `present` that is filled.
Tensor extend_cache(Call& call, const Sequences& sequences, std::size_t input, const Tensor& fresh,
                    const Tensor& present) {
  const Tensor to = sequences.of(present);
  const std::size_t end = sequences.past + fresh.shape[2];
  if (sequences.past > 0) {
    const bool fits = call.has(input) && call.inputs[input].rank() == 4 &&
                      call.inputs[input].shape[2] >= sequences.past &&
                      sliced(call.inputs[input], 2, 0, 0).shape == sliced(present, 2, 0, 0).shape;
    if (!fits) throw InputError(std::format("its cache lacks {} past tokens", sequences.past));
    copy(call.planner, sliced(sequences.of(call.inputs[input]), 2, 0, sequences.past),
         sliced(to, 2, 0, sequences.past));
  }
  copy(call.planner, expanded(fresh, sliced(to, 2, 0, fresh.shape[2]).shape),
       sliced(to, 2, sequences.past, fresh.shape[2]));
  const Tensor rest = sliced(to, 2, end, to.shape[2] - end);
  copy(call.planner, expanded(positions(0, 1), rest.shape), rest);
  return sliced(to, 2, 0, end);
}

Tensor attend_in_groups(Call& call, const Sequences& sequences, const Heads& fresh,
                        const Heads& present) {
  Heads heads = {.queries = sequences.of(fresh.queries), .keys = sequences.of(fresh.keys)};
  const auto past = static_cast<std::int64_t>(sequences.past);
  if (call.attributes.integer("do_rotary") != 0) {
    if (!call.has(7) || !call.has(8)) throw InputError("it lacks its cosines and sines");
    for (Tensor* x : {&heads.queries, &heads.keys}) {
      *x = rotated(call, *x, rows_from(call.inputs[7], past, fresh.length()),
                   rows_from(call.inputs[8], past, fresh.length()),
                   call.attributes.integer("rotary_interleaved") != 0);
    }
  }
  heads.keys = extend_cache(call, sequences, 3, heads.keys, present.keys);
  heads.values = extend_cache(call, sequences, 4, sequences.of(fresh.values), present.values);
  Tensors biases;
  if (call.has(10)) {
    const Tensor& bias = call.inputs[10];
    if (bias.rank() != 4 || bias.shape[3] < heads.total() ||
        (bias.shape[0] != 1 && bias.shape[0] != fresh.queries.shape[0])) {
      throw InputError("its bias has the shape " + text_of(bias.shape));
    }
    biases.push_back(sliced(sequences.of(bias), 3, 0, heads.total()));
  }
  add_causal_bias(call, heads, past, biases, call.attributes.integer("local_window_size"));
  return permuted(attend(call, std::move(heads), biases), {0, 2, 1, 3});
}

// A prompt may be padded on the right. After it, each sequence goes on at its own length.
void group_query_attention(Call& call) {
  const Integers lasts = call.integers(5);
  const Integers total = call.integers(6);
  const Heads fresh = grouped_heads(call);
  const auto length = static_cast<std::int64_t>(fresh.length());
  const auto fits = [&](std::int64_t last) {
    return last >= 0 && last < total[0] && (total[0] == length || last + 1 >= length);
  };
  if (total.size() != 1 || lasts.size() != fresh.queries.shape[0] || lasts.empty() ||
      total[0] < length || !std::ranges::all_of(lasts, fits) ||
      fresh.keys.shape != fresh.values.shape || fresh.total() != fresh.length() ||
      fresh.keys.shape[0] != lasts.size()) {
    throw InputError(std::format(
        "the lengths of its sequences do not fit queries of shape {} and keys of shape {}",
        text_of(fresh.queries.shape), text_of(fresh.keys.shape)));
  }
  Shape shape = fresh.keys.shape;
  shape[2] = std::max<std::size_t>(
      total[0], call.has(3) && call.inputs[3].rank() == 4 ? call.inputs[3].shape[2] : 0);
  const Heads present = {.keys = call.planner.allocate(fresh.keys.type, shape, row_major(4)),
                         .values = call.planner.allocate(fresh.keys.type, shape, row_major(4))};
  const auto past_of = [&](std::size_t i) -> std::size_t {
    return total[0] == length ? 0 : lasts[i] + 1 - length;
  };
  Tensors results;
  for (Sequences sequences = {}; sequences.first < lasts.size();
       sequences.first += sequences.count) {
    sequences.past = past_of(sequences.first);
    sequences.count = 1;
    while (sequences.first + sequences.count < lasts.size() &&
           past_of(sequences.first + sequences.count) == sequences.past)
      ++sequences.count;
    results.push_back(attend_in_groups(call, sequences, fresh, present));
  }
  Tensor result = permuted(concatenated(call.planner, std::move(results), 0), {0, 2, 1, 3});
  give_with_present(call, join_heads(call.planner, std::move(result)), present);
}

// Later versions of these ops add attributes. Any that is not listed must have the value that
// changes nothing.
bool has_only(const Attributes& attributes, std::initializer_list<std::string_view> names) {
  return std::ranges::all_of(attributes.values, [&](const auto& entry) {
    const auto& [name, value] = entry;
    const auto* integer = std::get_if<std::int64_t>(&value);
    const std::int64_t off =
        name.ends_with("window_size") ? -1 : static_cast<std::int64_t>(name == "causal");
    const bool is_off = integer != nullptr
                            ? *integer == off
                            : attributes.text(name) == "NONE" || name.ends_with("epsilon");
    return is_off || std::ranges::count(names, name) > 0;
  });
}

}  // namespace

std::span<const Op> attention_ops() {
  // clang-format off
  static constexpr auto kOps = std::to_array<Op>({
    {"Attention", "fffxff-", attention, Role::multiplies, "fff-", [](const Attributes& given) {
      return has_only(given, {"is_causal", "kv_num_heads", "q_num_heads", "qk_matmul_output_mode",
                              "scale", "softcap", "softmax_precision"}); }},
    {"com.microsoft::Attention", "fwfi-f-", projected_attention, Role::multiplies, "f-",
     [](const Attributes& given) {
       return has_only(given, {"mask_filter_value", "num_heads", "qkv_hidden_sizes", "scale",
                               "unidirectional"}); },
     [](Planner& planner, const Attributes&, const Tensor& weights) {
       if (weights.rank() != 2) throw InputError("its weights need 2 axes");
       return packed(planner, weights); }},
    {"com.microsoft::GroupQueryAttention", "fffffiiff-f-", group_query_attention, Role::multiplies,
     "fff-", [](const Attributes& given) {
       return given.integer("smooth_softmax") != 1 &&
              has_only(given, {"do_rotary", "kv_num_heads", "local_window_size", "num_heads",
                               "rotary_interleaved", "scale", "smooth_softmax", "softcap"}); }},
    {"com.microsoft::MultiHeadAttention", "ffffifff-", multi_head_attention, Role::multiplies,
     "fff-", [](const Attributes& given) {
       return has_only(given, {"mask_filter_value", "num_heads", "scale", "unidirectional"}); }},
  });
  // clang-format on
  return kOps;
}

}  // namespace mezzo::provider
