import threading

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import mezzo
from toys import assert_identical, loss_of, mlp, prepared, train

FP32 = torch.float32


class Fp32Peak(TorchDispatchMode):
    """The most bytes of fp32 memory, made under it, that were alive at once."""

    def __init__(self):
        super().__init__()
        self.storages = {}
        self.bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.dtype == FP32 and not result.is_meta:
            storage = result.untyped_storage()
            reference = torch.multiprocessing.reductions.StorageWeakRef(storage)
            self.storages[reference] = storage.nbytes()
            self.bytes = max(
                self.bytes, sum(n for r, n in self.storages.items() if not r.expired())
            )
        return result


def stack_of_layers():
    return nn.Sequential(*[nn.Linear(64, 64) for _ in range(10)])


def test_no_more_than_one_weight_exists_in_fp32_at_a_time(dtype):
    with Fp32Peak() as peak:
        with mezzo.model_init(dtype):
            model = stack_of_layers()
            assert {weight.dtype for weight in model.parameters()} == {dtype}
        mezzo.initialize(model, dtype=dtype)
    assert peak.bytes == 64 * 64 * 4


def test_a_seed_gives_the_fp32_models_weights_rounded(dtype):
    def build():
        model = nn.Sequential(mlp(), nn.Embedding(4, 4), nn.LSTM(4, 4), nn.BatchNorm1d(4))
        nn.init.xavier_uniform_(model[0][0].weight)
        return model

    with mezzo.model_init(dtype):
        born = build()
    for name, value in build().state_dict().items():
        stays = name.startswith(("0.1.", "3."))
        assert_identical(born.state_dict()[name], value if stays else value.to(dtype))


def test_orthogonal_initialization_works(dtype):
    with mezzo.model_init(dtype):
        weight = nn.init.orthogonal_(nn.Linear(8, 8).weight).float()
    torch.testing.assert_close(weight @ weight.T, torch.eye(8), rtol=0, atol=0.02)


def test_buffers_and_other_threads_are_left_alone():
    others = []
    with mezzo.model_init("bf16"):
        module = nn.Module()
        module.register_buffer("inv_freq", 1 / torch.arange(1.0, 5))
        thread = threading.Thread(target=lambda: others.append(nn.Linear(1, 1)))
        thread.start()
        thread.join()
    assert module.inv_freq.dtype == others[0].weight.dtype == nn.Linear(1, 1).weight.dtype == FP32


def test_a_scope_rule_decides_by_the_whole_path():
    class Part(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(1, 1, bias=False)

    class Whole(Part):
        def __init__(self):
            super().__init__()
            self.a, self.b = Part(), Part()
            nn.init.constant_(self.head.weight, 0.1)

    policy = mezzo.Policy(rules=[{"scope": ["head", "b.head"], "class": "fp32"}])
    torch.manual_seed(0)
    with mezzo.model_init("bf16", policy):
        model = Whole()
    assert [weight.dtype for weight in model.parameters()] == [FP32, torch.bfloat16, FP32]
    after = torch.get_rng_state()
    torch.manual_seed(0)
    for born, plain in zip(model.parameters(), Whole().parameters(), strict=True):
        assert_identical(born, plain.to(born.dtype))
    assert_identical(after, torch.get_rng_state())


def test_a_meta_model_gets_its_memory_in_16_bits(dtype):
    with torch.device("meta"):
        model = stack_of_layers()
    with Fp32Peak() as peak:
        mezzo.initialize(model, dtype=dtype).to_empty(device="cpu")
    assert peak.bytes == 0
    assert {weight.dtype for weight in model.parameters()} == {dtype}


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("optimizer_first", [False, True])
def test_a_meta_model_trains_like_one_that_was_converted(assign, optimizer_first, dtype):
    settings = {"dtype": dtype, "loss_scale": 8}
    with torch.device("meta"):
        model = mezzo.initialize(mlp(), **settings)
    if optimizer_first:
        model, optimizer = prepared(model, **settings)
    if not assign:
        model.to_empty(device="cpu")
    model.load_state_dict(mlp().state_dict(), assign=assign)
    if not optimizer_first:
        model, optimizer = prepared(model, **settings)
    converted = prepared(mlp(), **settings)
    train(model, optimizer, range(3))
    train(*converted, range(3))
    assert_identical(mezzo.fp32_state_dict(model), mezzo.fp32_state_dict(converted[0]))
    assert loss_of(model) == loss_of(converted[0])


def test_an_initializer_of_several_ops_is_rounded_once(dtype):
    def build():
        torch.manual_seed(0)
        layer = nn.Linear(64, 64)
        layer.weight.data.uniform_(-1, 1).erfinv_().mul_(0.02).clamp_(-2, 2)
        return layer.weight

    with mezzo.model_init(dtype):
        born = build()
    assert_identical(born, build().to(dtype))


def tied_on_meta():
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5, bias=False))
    model[1].weight = model[0].weight
    return prepared(model)


@pytest.mark.parametrize("stored", [FP32, torch.bfloat16])
def test_a_tie_holds_when_a_checkpoint_is_assigned(stored):
    model, optimizer = tied_on_meta()
    model.load_state_dict(
        dict.fromkeys(["0.weight", "1.weight"], torch.ones(5, 4, dtype=stored)), assign=True
    )
    assert model[0].weight is model[1].weight is mezzo.master_params(optimizer)[0]


def test_a_tie_that_to_empty_has_broken_is_an_error_until_it_is_made_again():
    model, optimizer = tied_on_meta()
    model.to_empty(device="cpu")
    with pytest.raises(ValueError, match="tie it again"):
        model(torch.arange(5))
    model[1].weight = model[0].weight
    assert mezzo.master_params(optimizer)[0] is model[1].weight
