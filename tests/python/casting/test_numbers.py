"""Bounds, epsilons, positions and random numbers that 16 bits cannot hold."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import mezzo
from beside_fp32 import Formula, assert_as_in_fp32, compiled
from toys import relative_error

pytestmark = pytest.mark.usefixtures("device")

LOW, HIGH = 1e-9, 1 - 1e-4

BETWEEN_NUMBERS = {
    "clamp": lambda p: p.clamp(LOW, HIGH),
    "clip": lambda p: p.clip(LOW, HIGH),
    "clamp_min and clamp_max": lambda p: p.clamp_min(LOW).clamp_max(HIGH),
    "hardtanh": lambda p: F.hardtanh(p, LOW, HIGH),
    "negated": lambda p: -(-p).clamp(-HIGH, -LOW),
    "squeezed": lambda p: p * HIGH + LOW,
    "an epsilon in a tensor": lambda p: (p + torch.tensor(LOW)).clamp_max(HIGH),
    "where": lambda p: torch.where(p == 0, LOW, p).masked_fill(p == 1, HIGH),
    "full_like": lambda p: p.maximum(torch.full_like(p, LOW)).minimum(p.new_full((), HIGH)[None]),
    "logit": lambda p: p.logit(1e-4).sigmoid(),
}
KEEPING_THE_TYPE = {
    "clamp_": lambda p: p.clamp_(LOW, HIGH),
    "hardtanh_": lambda p: F.hardtanh(p, LOW, HIGH, inplace=True),
    "out": lambda p: torch.clamp(p, LOW, HIGH, out=torch.empty_like(p)),
    "add_": lambda p: p.add_(2 * LOW).clamp_max_(HIGH),
    "masked_fill_": lambda p: p.masked_fill_(p == 0, 2 * LOW).clamp_max_(HIGH),
    "tensors": lambda p: p.clamp(torch.tensor(LOW), torch.tensor(HIGH)),
    "tensors in place": lambda p: p.clamp_(torch.full(p.shape, LOW), torch.full(p.shape, HIGH)),
    "maximum and minimum": lambda p: torch.tensor(HIGH).minimum(p.maximum(torch.tensor(LOW))),
    "max and min": lambda p: torch.min(torch.max(p, torch.tensor(LOW)), torch.tensor(HIGH)),
}


def inside_a_model(function, *inputs, dtype):
    model = Formula(lambda net, *args: function(*args))
    return mezzo.initialize(model, dtype=dtype, output_dtype=None)(*inputs)


@pytest.mark.parametrize("how", BETWEEN_NUMBERS)
def test_a_bound_close_to_0_or_1_guards_a_logarithm_as_in_fp32(how, dtype):
    def logarithms(p):
        guarded = BETWEEN_NUMBERS[how](p)
        return torch.stack([guarded.log(), (1 - guarded).log()])

    p = torch.tensor([0, 0.5, 1])
    assert (
        relative_error(inside_a_model(logarithms, p.to(dtype), dtype=dtype), logarithms(p)) < 0.01
    )


@pytest.mark.parametrize("how", KEEPING_THE_TYPE)
def test_a_result_that_keeps_its_16_bits_lies_within_the_bounds(how, dtype):
    with mezzo.autocast(dtype):
        result = KEEPING_THE_TYPE[how](torch.tensor([0, 0.5, 1], dtype=dtype))
    low, middle, high = result.tolist()
    assert result.dtype == dtype
    assert LOW <= low < 1e-7
    assert (middle, high) == (0.5, 1 - torch.finfo(dtype).eps / 2)


def test_logit_in_place_keeps_its_margin(dtype):
    p = torch.tensor([0, 0.25, 1])
    with mezzo.autocast(dtype):
        assert p.to(dtype).logit_(1e-4).tolist() == p.logit(1e-4).to(dtype).tolist()


def test_any_bound_holds_and_is_the_nearest_that_does(dtype):
    everything = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    everything = everything[everything.isfinite()]
    for bound in (torch.randn(20) * torch.logspace(-9, 4, 20)).tolist():
        with mezzo.autocast(dtype):
            above, below = (
                everything.clone().clamp_min_(bound),
                everything.clone().clamp_max_(bound),
            )
        assert above.min() == everything[everything.float() >= bound].min()
        assert below.max() == everything[everything.float() <= bound].max()


def test_ordinary_numbers_leave_a_result_in_16_bits(dtype):
    x = torch.ones(2, 2, dtype=dtype)
    with mezzo.autocast(dtype):
        results = [x.clamp(-0.1, 1e4), x * 55.99, x / 0.3, x + 0.1, x * torch.ones(2, dtype=int)]
    assert {result.dtype for result in results} == {dtype}


def assigned(target, index, values):
    target[index] = values
    return target


def one_by_one(like):
    target = like.new_zeros(3000)
    for position in range(250, 3000, 7):
        target[position] = position
    return target


POSITIONS = {
    "arange": lambda like: torch.arange(3000, dtype=like.dtype),
    "linspace": lambda like: torch.linspace(0, 2999, 3000, dtype=like.dtype),
    "to": lambda like: torch.arange(3000).to(like.dtype),
    "to a tensor's type": lambda like: (torch.arange(3000, dtype=torch.int32) + 5).to(like),
    "type_as": lambda like: torch.arange(3000.0).type_as(like),
    "scaled": lambda like: (torch.arange(3000).float() * 1.5 + 1)[None].to(like.dtype)[0],
    "divided": lambda like: (torch.arange(3000) / 3).type(like.dtype),
    "cumsum": lambda like: like.new_ones(3000).cumsum(0).type_as(like),
    "cumsum with a type": lambda like: torch.ones(3000, dtype=bool).cumsum(0, dtype=like.dtype),
    "promoted": lambda like: torch.arange(3000) * like.new_ones(1),
    "list": lambda like: torch.tensor(list(range(3000)), dtype=like.dtype),
    "nested list": lambda like: torch.as_tensor([list(range(3000))], dtype=like.dtype)[0],
    "range": lambda like: like.new_tensor(range(3000)),
    "keyword": lambda like: torch.tensor(data=(2999, 2997), dtype=like.dtype),
    "copy_": lambda like: like.new_empty(3000).copy_(torch.arange(3000)),
    "assigned": lambda like: assigned(like.new_zeros(2, 3000), 1, torch.arange(3000.0))[1],
    "by index": lambda like: assigned(
        like.new_zeros(3000), torch.arange(3000), torch.arange(3000.0)
    ),
    "one by one": one_by_one,
}


def waves(positions):
    def forward(net, rates):
        return net.layer(torch.outer(positions(net.layer.weight), rates.to(net.dtype)).sin())

    return Formula(forward), torch.arange(1, 17) / 16


@pytest.mark.parametrize("how", POSITIONS)
def test_positions_in_a_weights_type_stay_exact(how, dtype):
    assert_as_in_fp32(*waves(POSITIONS[how]), dtype=dtype)


def test_a_table_of_positions_stays_exact_as_a_buffer(dtype):
    class Converts(torch.nn.Module):
        def forward(self):
            return self.positions[:, :3002].to(dtype), self.mask.to(dtype)

    model = Converts()
    model.register_buffer("positions", torch.arange(4000).repeat(2, 1))
    model.register_buffer("mask", torch.eye(2, dtype=torch.int64))
    mezzo.initialize(model, dtype=dtype, output_dtype=None)
    for _ in range(2):
        positions, mask = model()
        assert (positions[1, -1].item(), mask.dtype) == (3001, dtype)
        model._apply(torch.clone)


@pytest.mark.parametrize("passed", ["by place", "by name", "in a dict"])
def test_a_batch_of_positions_stays_exact_as_an_input(passed, dtype):
    class Converts(torch.nn.Module):
        def forward(self, first=None, **named):
            pair = first if isinstance(first, dict) else {"positions": first} | named
            return (pair["positions"] + 1).to(dtype), pair["mask"].to(dtype)

    model = mezzo.initialize(Converts(), dtype=dtype, output_dtype=None)
    for start in (0, 3000):
        positions, mask = (
            torch.tensor([[start + 1, start + 3001]] * 2),
            torch.tensor([[1, 0]] * 2),
        )
        if passed == "by place":
            results = model(positions, mask=mask)
        else:
            named = {"positions": positions, "mask": mask}
            results = model(**named) if passed == "by name" else model(named)
        assert results[0].tolist() == (positions + 1).tolist()
        assert results[1].dtype == dtype


def test_positions_that_are_copied_to_a_view_reach_its_base(dtype):
    def forward():
        target = torch.ones(3000, 2, dtype=dtype)
        target[:, 1].copy_(torch.arange(3000))
        return target

    assert inside_a_model(forward, dtype=dtype).tolist() == [[1, i] for i in range(3000)]


def test_positions_that_must_be_rounded_get_a_warning(dtype):
    def forward(net, x):
        return assigned(net.layer(x), (slice(None), 0), torch.arange(3000))

    model = mezzo.initialize(Formula(forward), dtype=dtype)
    with pytest.warns(UserWarning, match="writes positions .* make that tensor in fp32"):
        model(torch.ones(3000, 16))


def test_lists_that_16_bits_do_not_spoil_get_the_type_that_a_model_asks_for(dtype):
    def make(x):
        return torch.tensor([0.1, 256], dtype=dtype), x.new_tensor([[1], [-torch.inf]])

    assert {y.dtype for y in inside_a_model(make, torch.ones(1, dtype=dtype), dtype=dtype)} == {
        dtype
    }


def test_torchs_constructors_still_report_bad_input(dtype):
    endless = []
    endless.append(endless)
    for arguments, error in (((), TypeError), ((endless,), (TypeError, ValueError))):
        with pytest.raises(error):
            inside_a_model(lambda *a: torch.tensor(*a, dtype=dtype), *arguments, dtype=dtype)
    with pytest.raises(TypeError):
        torch.Tensor.new_tensor(1, [1])


def test_positions_stay_exact_in_an_island_and_in_a_recomputation(device):
    def positions(like):
        with torch.autocast(device, enabled=False):
            steps = torch.arange(3000, dtype=like.dtype)
        scale = like.sum() * 0 + 1
        return checkpoint(lambda s: steps.to(like.dtype) * s, scale, use_reentrant=False)

    assert_as_in_fp32(*waves(positions))


@pytest.mark.only_on("cpu")
def test_positions_stay_exact_in_a_compiled_model():
    def positions(like):
        return sum(POSITIONS[how](like) for how in ("arange", "scaled", "cumsum"))

    assert_as_in_fp32(*waves(positions), wrap=compiled)


@pytest.mark.parametrize(
    "make",
    [
        torch.hann_window,
        pytest.param(torch.kaiser_window, marks=pytest.mark.not_simulated),
        torch.fft.fftfreq,
        torch.fft.rfftfreq,
    ],
)
def test_windows_and_frequencies_in_a_weights_type_are_those_of_fp32(make, dtype):
    actual = inside_a_model(lambda: make(9, dtype=dtype), dtype=dtype)
    assert actual.tolist() == make(9).tolist()


def test_other_tensors_get_the_type_that_a_model_asks_for(dtype):
    def convert(x):
        tensors = (x, x > 0, x.to(torch.uint8), torch.arange(2.0).sin(), x * torch.arange(2))
        return [tensor.to(dtype) for tensor in tensors] + [torch.full((1,), 0.1, dtype=dtype)]

    assert {y.dtype for y in inside_a_model(convert, torch.ones(2), dtype=dtype)} == {dtype}


def test_a_mask_of_integers_gets_it_too(dtype):
    def convert(mask):
        return [mask.to(dtype), (1.0 - mask).to(dtype), (mask * 2 - 1).to(dtype)]

    mask = torch.ones(2, 4, dtype=torch.long).tril()
    assert {y.dtype for y in inside_a_model(convert, mask, dtype=dtype)} == {dtype}


@pytest.mark.only_on("cpu")
def test_so_do_one_hot_rows(dtype):
    rows = inside_a_model(lambda: F.one_hot(torch.arange(8)).to(dtype), dtype=dtype)
    assert rows.dtype == dtype


def test_an_autograd_function_gets_the_values_that_its_backward_will_get(dtype):
    def compute():
        torch.manual_seed(0)
        positions = torch.arange(3000, dtype=dtype)
        return torch.stack([positions, torch.rand_like(positions), positions.softmax(0)])

    class Function(torch.autograd.Function):
        forward = staticmethod(lambda context: compute())

    assert inside_a_model(Function.apply, dtype=dtype).equal(compute())


@pytest.mark.parametrize("by", ["torch", "another library"])
def test_positions_stay_exact_in_a_reentrant_checkpoint(by, dtype):
    class Calling(torch.autograd.Function):
        forward = staticmethod(lambda context, function: function())

    def steps(*_):
        return torch.arange(3000, dtype=dtype)

    def forward(net):
        if by == "torch":
            return checkpoint(steps, net.layer.bias, use_reentrant=True)
        return Calling.apply(net.steps)

    model = mezzo.initialize(Formula(forward, steps=Formula(steps)), dtype=dtype)
    assert model().tolist() == list(range(3000))


def test_numbers_work_under_torch_func(dtype):
    with mezzo.autocast(dtype):
        slopes = torch.func.grad(lambda x: (x / 4 + 1).sum())(torch.ones(2, dtype=dtype))
    assert slopes.tolist() == [0.25, 0.25]


def test_outside_a_model_the_callers_type_is_kept(dtype):
    with mezzo.autocast(dtype):
        made = [torch.arange(2, dtype=dtype), torch.arange(2).to(dtype), torch.rand(2, dtype=dtype)]
        made += [torch.tensor([2999], dtype=dtype), made[0].clone().copy_(torch.arange(2998, 3000))]
    assert {tensor.dtype for tensor in made} == {dtype}


UNIFORM = {
    "rand": lambda x: torch.rand(x.shape, dtype=x.dtype),
    "rand_like": torch.rand_like,
    "uniform_": lambda x: torch.empty_like(x).uniform_(),
    "uniform_ with a range": lambda x: (torch.empty_like(x).uniform_(-1, 1).float() + 1) / 2,
    "exponential_": lambda x: (-torch.empty_like(x).exponential_(4096).float() * 4096).exp(),
}


@pytest.mark.parametrize("how", UNIFORM)
@pytest.mark.parametrize("in_model", [True, False])
def test_gumbel_noise_is_finite_and_has_eulers_constant_as_its_mean(how, in_model, dtype):
    def noise(x):
        return -(-UNIFORM[how](x).log()).log()

    x = torch.empty(100_000, dtype=dtype)
    draws = inside_a_model(noise, x, dtype=dtype) if in_model else mezzo.autocast(dtype)(noise)(x)
    assert draws.float().mean().item() == pytest.approx(0.5772, abs=0.02)


def test_a_models_uniform_numbers_are_those_of_fp32(dtype):
    def draw(x):
        torch.manual_seed(1)
        return torch.rand_like(x)

    x = torch.empty(64)
    assert inside_a_model(draw, x.to(dtype), dtype=dtype).tolist() == draw(x).tolist()
