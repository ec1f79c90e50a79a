import pytest

from benchmarks.train.bytes_per_parameter import measure


@pytest.mark.parametrize(
    ("opt_level", "dtype", "micro_batches", "expected"),
    [
        ("O0", "bf16", 1, 16),
        ("O1", "bf16", 2, 16),
        ("O2", "bf16", 1, 14),
        ("O2", "bf16", 2, 16),
        ("O2", "fp16", 1, 16),
        ("O2", "fp16", 2, 18),
        ("O3", "bf16", 1, 8),
    ],
)
def test_bytes_per_parameter_with_adamw(opt_level, dtype, micro_batches, expected):
    assert measure(opt_level, dtype, micro_batches, width=1024) == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(("opt_level", "expected"), [("O2", 8 + 8 / 128), ("O3", 6 + 8 / 128)])
def test_bytes_per_parameter_with_8_bit_moments(opt_level, expected):
    actual = measure(opt_level, "bf16", width=1024, state_dtype="int8")
    assert actual == pytest.approx(expected, abs=0.1)
