"""Long sums that OpInfo's samples do not reach, against fp64 on the same rounded inputs."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import mezzo
from mezzo._extension import native
from toys import Weight, backward, prepared, relative_error, saved_tensors

pytestmark = pytest.mark.usefixtures("device")


def assert_close(actual, expected, dtype, roundings=2):
    for ours, theirs in zip(actual, expected, strict=True):
        error = relative_error(ours.to_dense(), theirs.to_dense())
        assert error < roundings * torch.finfo(dtype).eps / 2


def check(op, shapes, dtype):
    def outcome(inputs, region):
        inputs = [x.requires_grad_() for x in inputs]
        with region:
            result = op(*inputs)
        return [result, *torch.autograd.grad(result, inputs, torch.full_like(result, 0.375))]

    inputs = [torch.rand(shape).to(dtype) for shape in shapes]
    expected = outcome([x.double() for x in inputs], torch.enable_grad())
    actual = outcome(inputs, mezzo.autocast(dtype))
    assert actual[0].dtype == dtype
    assert_close(actual, expected, dtype)


def peaked(x):
    """Every window that holds the middle has its maximum there."""
    middle = torch.zeros_like(x)
    middle[tuple(size // 2 for size in x.shape)] = 2
    return x + middle


def rows(count):
    return torch.zeros(count, dtype=torch.long)


IMAGE, LINE = [(1, 1, 64, 64)], [(1, 1, 2400)]
# CUDA's own kernels for these sum in fp32, and the simulated device runs the CPU's.
SOUND_ON_GPU = {
    "avg_pool1d": (lambda x: F.avg_pool1d(x, 1200, 1), LINE),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 31, 1, 15), IMAGE),
    "max_pool1d": (lambda x: F.max_pool1d(peaked(x), 1200, 1), LINE),
    "max_pool1d with indices": (lambda x: F.max_pool1d_with_indices(peaked(x), 1200, 1)[0], LINE),
    "max_pool2d": (lambda x: F.max_pool2d(peaked(x), [31], [1]), IMAGE),
    "max_pool2d with indices": (lambda x: F.max_pool2d_with_indices(peaked(x), 31, 1)[0], IMAGE),
    "im2col": (lambda x: F.unfold(x, 31), IMAGE),
}
SUMS = {
    "replicate": (lambda x: F.pad(x, (32,) * 4, "replicate"), [(1, 1, 4, 4)]),
    "max_pool3d": (lambda x: F.max_pool3d(peaked(x), 10, 1), [(1, 19, 19, 19)]),
    "area": (lambda x: F.interpolate(x, 64, mode="area"), [(1, 1, 2, 2)]),
    "adaptive_avg_pool1d": (lambda x: F.adaptive_avg_pool1d(x, 3000), [(1, 2)]),
    "adaptive_max_pool2d": (lambda x: F.adaptive_max_pool2d(x, (1, 3000)), [(1, 2, 2)]),
    "fractional_max_pool2d": (
        lambda x: F.fractional_max_pool2d(peaked(x), 31, 33, _random_samples=x.new_zeros(1, 1, 2)),
        IMAGE,
    ),
    "unfold": (lambda x: x.unfold(2, 1200, 1), LINE),
    "unfold_copy": (lambda x: torch.unfold_copy(x, 2, 1200, 1), LINE),
    "as_strided": (lambda x: x.as_strided((1200, 1200), (1, 1)), LINE),
    "as_strided_copy": (lambda x: torch.as_strided_copy(x, (1200, 1200), (1, 1)), LINE),
    "index_reduce": (lambda a, b: a.index_reduce(0, rows(2000), b, "mean"), [(1, 4), (2000, 4)]),
    "index_reduce_": (
        lambda a, b: a.clone().index_reduce_(0, rows(2000), b, "mean"),
        [(1, 4), (2000, 4)],
    ),
    "addbmm": (torch.addbmm, [(3, 3), (2000, 3, 2), (2000, 2, 3)]),
    "addbmm_": (lambda a, *b: a.clone().addbmm_(*b), [(3, 3), (2000, 3, 2), (2000, 2, 3)]),
    "bilinear": (F.bilinear, [(2, 3), (2, 4), (2000, 3, 4)]),
}


@pytest.mark.filterwarnings("ignore:index_reduce.. is in beta")
@pytest.mark.parametrize("name", SUMS)
def test_thousands_of_addends_add_up(name, dtype, route):
    check(*SUMS[name], dtype)


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("name", SOUND_ON_GPU)
def test_windows_that_overlap_add_up(name, dtype):
    check(*SOUND_ON_GPU[name], dtype)


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("queries", [(1, 1000, 2, 8), (1, 4, 65536, 8)], ids=["heads", "length"])
def test_the_gradients_that_many_queries_give_one_value_add_up(queries, route):
    query, key, value = (torch.rand(shape).bfloat16() for shape in (queries, *[(1, 1, 4, 8)] * 2))
    with mezzo.autocast("bf16"):
        result = F.scaled_dot_product_attention(query, key, value.requires_grad_(), enable_gqa=True)
    result.sum().backward()
    weights = (query.double() @ key.double().mT / 8**0.5).softmax(-1)
    assert_close([value.grad[0, 0, :, 0]], [weights.sum((0, 1, 2))], torch.bfloat16)


@pytest.mark.only_on("cpu")
def test_attention_that_is_nearly_certain_keeps_its_gradient(dtype, widened):
    def gradient(held_as, region):
        key = torch.tensor([[9], [0]], dtype=held_as, requires_grad=True)
        query, value = torch.ones(1, 1, dtype=held_as), torch.tensor([[64], [32]], dtype=held_as)
        with region:
            return torch.autograd.grad(F.scaled_dot_product_attention(query, key, value), key)

    expected = gradient(torch.float64, torch.enable_grad())
    assert_close(gradient(dtype, mezzo.autocast(dtype)), expected, dtype, roundings=4)


@pytest.mark.only_on("cpu")
def test_attention_at_a_near_tie_keeps_its_gradient(dtype, widened):
    def gradient(held_as, region):
        key = torch.tensor([[200], [200]], dtype=held_as, requires_grad=True)
        value = torch.tensor([[4096, 0], [4096, 1]], dtype=held_as)
        with region:
            result = F.scaled_dot_product_attention(torch.ones(1, 1, dtype=held_as), key, value)
        return torch.autograd.grad(result.sum(), key)

    expected = gradient(torch.float64, torch.enable_grad())
    assert_close(gradient(dtype, mezzo.autocast(dtype)), expected, dtype)


@pytest.mark.only_on("cpu")
def test_composed_attention_with_dropout_has_two_derivatives(dtype, widened):
    inputs = [torch.randn(shape).to(dtype) for shape in ((3, 6, 4), (3, 5, 4), (2, 3, 5, 7))]

    def outcome(held_as, region):
        leaves = [x.to(held_as, copy=True).requires_grad_() for x in inputs]
        torch.manual_seed(1)
        with region:
            result = F.scaled_dot_product_attention(*leaves, dropout_p=0.5)
        first = torch.autograd.grad(result.square().sum(), leaves, create_graph=True)
        return [result, *first, *torch.autograd.grad(sum(g.square().sum() for g in first), leaves)]

    expected = outcome(torch.float32, torch.enable_grad())
    assert_close(outcome(dtype, mezzo.autocast(dtype)), expected, dtype, roundings=4)


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize(
    "pool",
    [nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(3, 1, 1), nn.AvgPool2d(7), nn.AdaptiveMaxPool2d(5)],
    ids=str,
)
def test_the_usual_pools_save_no_fp32_copy(pool, dtype):
    with mezzo.autocast(dtype), saved_tensors() as saved:
        pool(torch.rand(1, 2, 14, 14, dtype=dtype, requires_grad=True))
    assert saved
    assert {tensor.dtype for tensor in saved if tensor.is_floating_point()} <= {dtype}


def test_a_view_of_windows_still_shares_its_memory(dtype):
    x = torch.zeros(8, dtype=dtype, requires_grad=True).clone()
    with mezzo.autocast(dtype), mezzo.fp32():
        x.unfold(0, 2, 4).fill_(1)
    assert x.tolist() == [1, 1, 0, 0, 1, 1, 0, 0]


class Recurrent(nn.Module):
    def __init__(self, layer, run=lambda layer, x: layer(x)[0]):
        super().__init__()
        self.layer, self.run = layer, run

    def forward(self, x):
        return self.run(self.layer, x)


def packed(layer, x):
    return layer(nn.utils.rnn.pack_padded_sequence(x, [1000, 900]))[0].data


def step_by_step(layer, x):
    state, outputs = None, []
    for row in x if isinstance(layer, nn.RNNCellBase) else x.split(1):
        state = layer(row, state)
        outputs.append(state[0] if isinstance(state, tuple) else state)
        state = state if isinstance(layer, nn.RNNCellBase) else state[1]
    return torch.stack(outputs)


RECURRENCES = {
    "gru": lambda: Recurrent(nn.GRU(8, 16)),
    "lstm": lambda: Recurrent(nn.LSTM(8, 16, bidirectional=True)),
    "packed lstm": lambda: Recurrent(nn.LSTM(8, 16), packed),
    "lstm with a projection": lambda: Recurrent(nn.LSTM(8, 16, proj_size=8)),
    "rnn": lambda: Recurrent(nn.RNN(8, 16)),
    "gru step by step": lambda: Recurrent(nn.GRU(8, 16), step_by_step),
    "gru cell": lambda: Recurrent(nn.GRUCell(8, 16), step_by_step),
    "lstm cell": lambda: Recurrent(nn.LSTMCell(8, 16), step_by_step),
    "rnn cell": lambda: Recurrent(nn.RNNCell(8, 16), step_by_step),
}


@pytest.mark.only_on("cpu")
@pytest.mark.filterwarnings("ignore:LSTM with projections is not supported")
@pytest.mark.parametrize("name", RECURRENCES)
def test_the_gradients_of_1000_steps_add_up(name, route):
    model, x = RECURRENCES[name](), torch.rand(1000, 2, 8)
    plain = copy.deepcopy(model).double()
    for each, data in ((plain, x.double()), (mezzo.initialize(model), x)):
        (each(data) - 0.5).square().mean().backward()
    gradients = ([weight.grad for weight in each.parameters()] for each in (model, plain))
    assert_close(*gradients, torch.bfloat16, roundings=4)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell])
def test_a_cell_with_a_long_memory_keeps_its_state(kind, level, dtype, route):
    model, x = Recurrent(kind(8, 16), step_by_step), torch.rand(400, 2, 8)
    with torch.no_grad():
        model.layer.bias_ih[:16] = -4  # Little comes in.
        model.layer.bias_ih[16:32] = 6.5  # The gate that keeps the state is about 0.9985.
    plain = copy.deepcopy(model)
    mezzo.initialize(model, opt_level=level, dtype=dtype)
    results = [each(x)[-1] for each in (model, plain)]
    torch.autograd.backward([result.sum() * 1024 for result in results])
    assert relative_error(*results) < 4 * torch.finfo(dtype).eps
    gradients = (each.layer.weight_ih.grad for each in (model, plain))
    assert relative_error(*gradients) < 4 * torch.finfo(dtype).eps


def with_one_view(weight, x):
    view = weight.T
    return sum((x @ view).sum() for _ in range(1000))


USES = {
    "linear": lambda weight, x: sum(F.linear(x, weight).sum() for _ in range(1000)),
    "elementwise": lambda weight, x: sum((weight * x).sum() for _ in range(1000)),
    "a new view each time": lambda weight, x: sum((x @ weight.T).sum() for _ in range(1000)),
    "one view": with_one_view,
}


@pytest.mark.parametrize("name", USES)
def test_1000_uses_of_a_16_bit_weight_add_up(name, route):
    model, optimizer = prepared(Weight(torch.zeros(2, 2), USES[name]))
    assert model.weight.dtype == torch.bfloat16
    for passes in (1, 2):
        backward(model(torch.ones(1, 2)), optimizer)
        assert model.weight.grad.tolist() == [[1000 * passes] * 2] * 2


USES_OF_ACTIVATIONS = USES | {
    "a sum in fp32": lambda h, x: sum(h.sum() for _ in range(1000)),
    "a conversion": lambda h, x: sum(h.float().sum() for _ in range(1000)),
}


@pytest.mark.parametrize("name", USES_OF_ACTIVATIONS)
def test_1000_uses_of_an_activation_add_up(name, route):
    def forward(weight, x):
        return USES_OF_ACTIVATIONS[name](weight * 2, x)

    model, optimizer = prepared(Weight(torch.zeros(2, 2), forward))
    backward(model(torch.ones(1, 2)), optimizer)
    assert model.weight.grad.tolist() == [[2000] * 2] * 2


def test_a_weight_of_many_uses_has_a_second_derivative_and_notices_a_write():
    weight = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
    with mezzo.autocast("bf16"):
        total = sum((weight * weight).float() for _ in range(32))
        last = weight * weight
    (slope,) = torch.autograd.grad(total, weight, create_graph=True)
    assert [slope.item(), torch.autograd.grad(slope, weight)[0].item()] == [64, 64]
    weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        last.backward()


def test_graphs_that_are_kept_from_earlier_steps_cost_no_fp32_gradient():
    model, optimizer = prepared(Weight(torch.ones(2), lambda weight: weight * 2), output_dtype=None)
    kept = []
    for _ in range(40):
        kept.append(model())
        backward(kept[-1].sum(), optimizer)
        optimizer.step()
    assert kept[-1].grad_fn.next_functions[0][0].variable is model.weight


class Convolutions(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.types = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "convolution" in func.__name__:
            self.types.add(args[0].dtype)
        return func(*args, **kwargs or {})


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize(
    ("layer", "size", "is_sound"),
    [
        (nn.Conv2d(2, 2, 3, 2, 1), (1, 1), False),
        (nn.Conv2d(2, 2, 7, padding=3), (2, 9), False),
        (nn.Conv2d(2, 2, 5, padding="same", groups=2), (9, 4), False),
        (nn.Conv2d(2, 2, 3, padding=4, dilation=4), (8, 8), False),
        (nn.Conv2d(2, 2, 1, padding=2), (2, 2), False),
        (nn.Conv1d(2, 2, 5, padding=2), (3,), False),
        (nn.Conv3d(2, 2, 3, padding=1), (2, 8, 8), False),
        (nn.ConvTranspose2d(2, 2, 5, padding=2), (2, 2), False),
        (nn.ConvTranspose1d(2, 2, 3, padding=3), (6,), False),
        (nn.ConvTranspose2d(2, 2, 3, output_padding=1, dilation=2), (8, 8), False),
        (nn.Conv2d(2, 2, 3, padding=1), (3, 3), True),
        (nn.Conv2d(2, 2, 7, 2, 3), (32, 32), True),
        (nn.Conv2d(2, 2, 1), (1, 1), True),
        (nn.Conv2d(2, 2, 3, padding=1).requires_grad_(False), (1, 1), True),
        (nn.ConvTranspose2d(2, 2, 4), (1, 1), True),
        (nn.ConvTranspose2d(2, 2, 3, 2, 1, output_padding=1), (4, 4), True),
    ],
    ids=str,
)
def test_a_native_cpu_convolves_in_16_bits_only_where_that_is_sound(layer, size, is_sound):
    native.force_widening(False)
    try:
        with Convolutions() as convolutions, mezzo.autocast("bf16"):
            layer(torch.rand(2, 2, *size, requires_grad=True)).sum().backward()
    finally:
        native.force_widening(None)
    assert convolutions.types == {torch.bfloat16 if is_sound else torch.float32}


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize(("size", "taps", "stride"), [(1, 3, 2), (1, 5, 1), (2, 7, 1)])
def test_a_map_smaller_than_the_filter_gets_the_right_gradients(size, taps, stride, dtype, route):
    shapes = [(8, 64, size, size), (64, 64, taps, taps)]
    check(lambda x, weight: F.conv2d(x, weight, None, stride, taps // 2), shapes, dtype)


LAYOUTS = {
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "bsr": lambda dense: dense.to_sparse_bsr(2),
}
SPARSE_PRODUCTS = {
    "@": lambda sparse, x: sparse @ x,
    "mm": torch.mm,
    "mv": lambda sparse, x: torch.mv(sparse, x[:, 0]),
    "addmm": lambda sparse, x: torch.addmm(x[:4], sparse, x, alpha=0.5),
    "addmm_": lambda sparse, x: x[:4].clone().addmm_(sparse, x),
    "addmv": lambda sparse, x: torch.addmv(x[0], sparse, x[:, 0]),
    "bmm": lambda sparse, x: torch.bmm(torch.stack([sparse]), x[None]),
    "linear": lambda sparse, x: F.linear(sparse, x.T),
    "linear with a sparse weight": lambda sparse, x: F.linear(x.T, sparse),
    "on the right": lambda sparse, x: x[:, :4] @ sparse,
    "both sparse": lambda sparse, x: (sparse @ x.to_sparse(layout=sparse.layout)).to_dense(),
    "sparse.mm": torch.sparse.mm,
    "sparse.addmm": lambda sparse, x: torch.sparse.addmm(x[:4], sparse, x),
}


@pytest.mark.not_simulated
@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("learnt", [False, True], ids=["fixed", "learnt"])
@pytest.mark.parametrize("name", SPARSE_PRODUCTS)
def test_a_sparse_product_works_in_each_layout_in_which_fp32s_does(name, learnt, dtype, route):
    edges, x = torch.rand(4, 2000).round(decimals=0), torch.rand(2000, 4).to(dtype)

    def outcome(layout, x, region):
        inputs = [layout(edges).requires_grad_(learnt), x.requires_grad_()]
        with region:
            result = SPARSE_PRODUCTS[name](*inputs)
        return [result, *torch.autograd.grad(result.float().sum(), inputs[not learnt :])]

    for layout in LAYOUTS.values():
        try:
            expected = outcome(layout, x.float().detach(), torch.enable_grad())
        except RuntimeError:
            continue
        assert_close(outcome(layout, x.detach(), mezzo.autocast(dtype)), expected, dtype)


@pytest.mark.not_simulated
@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_learnt_sparse_tensor_may_reach_a_product_through_a_view(dtype):
    def product(values, x):
        sparse = torch.sparse_coo_tensor(torch.arange(4).repeat(2, 1), values, (4, 4))
        return torch.bmm(sparse.unsqueeze(0), x)

    check(product, [(4,), (1, 4, 2)], dtype)


SPARSE_SUMS = {
    "coalesce": lambda sparse: sparse.coalesce().values(),
    "to_dense": torch.Tensor.to_dense,
    "before a product": lambda sparse: sparse.coalesce() @ torch.ones(1, 1, dtype=sparse.dtype),
}


@pytest.mark.not_simulated
@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("name", SPARSE_SUMS)
def test_sparse_entries_in_one_place_add_up(name, dtype):
    def total(values):
        places = torch.zeros(2, len(values), dtype=torch.long)
        return SPARSE_SUMS[name](torch.sparse_coo_tensor(places, values, (1, 1)))

    check(total, [(8000,)], dtype)
