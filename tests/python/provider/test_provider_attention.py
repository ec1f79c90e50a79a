"""The fused ops of transformers, on seeded random shapes and attributes."""

import numpy as np
import pytest

from graphs import convert, error
from sketch import ROUNDING, SEEDS, Sketch, check, provider_alone

# Within a fused op, the emulation rounds nothing and the provider rounds each product's operands.
FUSED = 2 * ROUNDING


def small(s, *shape, constant=False):
    return s.tensor(s.random.uniform(-1, 1, shape).astype("f"), constant)


def sizes(s):
    """The batch, the length, the width of a head, and the heads of the keys and of the queries."""
    shared, repeats = s.sizes(2, 3)
    return s.sizes(1, 3)[0], s.choice(1, 3, 30, 75), s.choice(16, 32), shared, shared * repeats


@pytest.mark.parametrize("seed", range(40))
def test_standard_attention(seed):
    s = Sketch(seed)
    batch, length, width, shared, heads = sizes(s)
    past, is_flat = s.choice(0, 0, 5, 70), s.choice(False, True)
    attributes = {"is_causal": s.choice(0, 1), "softcap": s.choice(0.0, 0.0, 2.0)}
    if is_flat:
        attributes |= {"q_num_heads": heads, "kv_num_heads": shared}
    inputs = [
        small(s, *((batch, length, count * width) if is_flat else (batch, count, length, width)))
        for count in (heads, shared, shared)
    ]
    shape = (
        *s.choice((), (batch, 1), (batch, heads if heads == shared else 1)),
        length,
        past + length,
    )
    seen = s.random.random(shape) < 0.7
    seen[..., 0] = True
    # ONNX Runtime 1.24, on which the emulation runs, caps the scores after it has masked them.
    if attributes["softcap"]:
        attributes["is_causal"] = 0
    inputs.append(
        ""
        if attributes["softcap"]
        else s.choice("", s.tensor(seen, constant=False), small(s, *shape, constant=True))
    )
    inputs += [small(s, batch, shared, past, width) for _ in range(2 if past else 0)]
    outputs = s.node("Attention", *inputs, results=3 if past else 1, **attributes)
    rank = 3 if is_flat else 4
    check(s, outputs, [rank, 4, 4] if past else rank, FUSED)


def padding_mask(s, batch, total):
    lengths = np.int32(s.sizes(batch, total))
    mask = s.choice(None, lengths, np.int32(np.arange(total) < lengths[:, None]))
    return "" if mask is None else s.tensor(mask, constant=False)


@pytest.mark.parametrize("seed", SEEDS)
def test_attention_with_its_projection(seed):
    s = Sketch(seed)
    batch, length, width, _, heads = sizes(s)
    (depth,), widths = s.sizes(1, 70), [heads * width, heads * width, heads * s.choice(8, width)]
    weights = s.random.uniform(-1, 1, (depth, sum(widths))) / depth**0.5
    y = s.node(
        "com.microsoft::Attention",
        small(s, batch, length, depth),
        s.tensor(weights.astype("f")),
        small(s, sum(widths), constant=True),
        padding_mask(s, batch, length),
        "",
        s.choice("", small(s, 1, heads, length, length, constant=True)),
        num_heads=heads,
        qkv_hidden_sizes=widths,
        unidirectional=s.choice(0, 1),
    )
    check(s, y, 3, FUSED)


@pytest.mark.parametrize("seed", SEEDS)
def test_multi_head_attention(seed):
    s = Sketch(seed)
    batch, length, width, _, heads = sizes(s)
    past = s.choice(0, 9)
    keys = length if past else s.sizes(1, 90)[0]
    outputs = s.node(
        "com.microsoft::MultiHeadAttention",
        *(small(s, batch, each, heads * width) for each in (length, keys, keys)),
        s.choice("", small(s, 3 * heads * width, constant=True)),
        padding_mask(s, batch, past + keys),
        s.choice("", small(s, batch, heads, length, past + keys, constant=True)),
        *(small(s, batch, heads, past, width) for _ in range(2 if past else 0)),
        results=3 if past else 1,
        num_heads=heads,
        unidirectional=s.choice(0, 1) if past else 0,
    )
    check(s, outputs, [3, 4, 4] if past else 3, FUSED)


def tables(s, positions, half):
    angles = s.random.uniform(0, 6, (positions, half))
    return [s.tensor(function(angles).astype("f")) for function in (np.cos, np.sin)]


@pytest.mark.parametrize("seed", range(40))
def test_group_query_attention(seed):
    s = Sketch(seed)
    batch, length, width, shared, heads = sizes(s)
    past = s.choice(0, 4, 40)
    batch = 1 if past and length > 1 else batch
    lasts = [past + length - 1, *(s.sizes(batch - 1, past) if past else [length - 1] * (batch - 1))]
    if s.choice(False, True):
        inputs = [small(s, batch, length, count * width) for count in (heads, shared, shared)]
    else:
        inputs = [small(s, batch, length, (heads + 2 * shared) * width), "", ""]
    inputs += [small(s, batch, shared, past, width) for _ in range(2)]
    inputs += [s.tensor(np.int32(each), constant=False) for each in (lasts, past + length)]
    attributes = {
        "do_rotary": s.choice(0, 1),
        "rotary_interleaved": s.choice(0, 1),
        "local_window_size": s.choice(-1, -1, 3),
    }
    inputs += tables(s, 128, s.choice(8, width // 2)) if attributes["do_rotary"] else []
    op = "com.microsoft::GroupQueryAttention"
    check(
        s,
        s.node(op, *inputs, results=3, num_heads=heads, kv_num_heads=shared, **attributes),
        [3, 4, 4],
        FUSED,
    )


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("domain", ["", "com.microsoft::"])
def test_rotary_embedding(domain, seed):
    s = Sketch(seed)
    batch, length, width, _, heads = sizes(s)
    turning, is_flat = s.choice(8, width), s.choice(False, True)
    x = small(s, *((batch, length, heads * width) if is_flat else (batch, heads, length, width)))
    positions = s.tensor(s.random.integers(0, 128, (batch, length)), constant=False)
    table = tables(s, 128, turning // 2)
    inputs = [positions, *table] if domain else [*table, positions]
    attributes = {
        "interleaved": s.choice(0, 1),
        "num_heads": heads,
        "rotary_embedding_dim": turning,
    }
    check(s, s.node(f"{domain}RotaryEmbedding", x, *inputs, **attributes), 3 if is_flat else 4)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("op", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_norms_of_a_sum(op, seed):
    s = Sketch(seed)
    shape = [*s.sizes(2, 9), *s.sizes(1, 200, least=8)]
    parameters = [
        s.either(shape[-1:]) for _ in range(s.sizes(1, 2 if "Simplified" in op else 3)[0])
    ]
    y, _, _, total = s.node(
        f"com.microsoft::{op}", s.numbers(shape), s.numbers(shape), *parameters, results=4
    )
    s.nodes[-1].output[1:3] = ["", ""]
    check(s, [y, total], [3, 3], FUSED)


@pytest.mark.parametrize("op", ["BiasGelu", "FastGelu"])
def test_gelu_with_a_bias(op):
    s = Sketch(0)
    check(s, s.node(f"com.microsoft::{op}", s.numbers([3, 5, 70]), s.numbers([70], True)), 3)


@pytest.mark.parametrize("seed", range(10))
def test_spelled_out_attention_with_repeated_heads_and_shapes_that_it_computes(seed):
    s = Sketch(seed)
    batch, length, width, shared, heads = sizes(s)

    def repeated(past):
        x = s.node(
            "Concat",
            small(s, batch, shared, past, width),
            small(s, batch, shared, length, width),
            axis=2,
        )
        total = s.node("Shape", x, start=2, end=3)
        wide = s.node(
            "Concat", s.tensor([batch, shared, heads // shared]), total, s.tensor([width]), axis=0
        )
        x = s.node("Expand", s.node("Unsqueeze", x, s.tensor([2])), wide)
        return s.node(
            "Reshape", x, s.node("Concat", s.tensor([batch, heads]), total, s.tensor([-1]), axis=0)
        )

    past = s.choice(0, 7, 100)
    keys = s.node(
        "Mul", s.node("Transpose", repeated(past), perm=[0, 1, 3, 2]), s.tensor(np.float32(0.25))
    )
    weights = s.node("Softmax", s.node("MatMul", small(s, batch, heads, length, width), keys))
    weights = s.node("Where", s.node("IsNaN", weights), s.tensor(np.float32(0)), weights)
    check(s, s.node("MatMul", weights, repeated(past)), 4, FUSED)


def attention_by_formula(feed, seen):
    queries, keys, values = list(feed.values())[:3]
    powers = np.exp(queries @ keys.swapaxes(-1, -2) / queries.shape[-1] ** 0.5) * seen
    return powers / np.maximum(powers.sum(-1, keepdims=True), 1e-30) @ values


def test_a_causal_mask_starts_after_the_past_also_with_more_keys_than_queries():
    s = Sketch(0)
    inputs = [small(s, 2, length, 32) for length in (3, 9, 9)]
    y = s.node("com.microsoft::MultiHeadAttention", *inputs, num_heads=1, unidirectional=1)
    (actual,) = provider_alone(convert(s.model(y, 3, 23), "bf16")).run(None, s.feed)
    assert error(attention_by_formula(s.feed, np.tri(3, 9)), actual) < FUSED


def test_a_query_that_sees_no_key_gives_zeros():
    s = Sketch(0)
    seen = np.arange(6) >= np.full((6, 1), 2)
    inputs = [*(small(s, 1, 2, 6, 8) for _ in range(3)), s.tensor(seen, constant=False)]
    model = s.model(s.node("Attention", *inputs, is_causal=1), 4, 23)
    (actual,) = provider_alone(convert(model, "bf16")).run(None, s.feed)
    assert error(attention_by_formula(s.feed, seen * np.tri(6)), actual) < FUSED
