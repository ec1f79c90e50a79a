"""`apex.amp`: registered functions, `disable_casts` and the first interface."""

import math
import types

import pytest
import torch
import torch.nn.functional as F

from apex_toys import fresh_amp, initialized  # noqa: F401
from mezzo.apex import amp
from toys import Weight, assert_identical, mlp

F16, F32 = torch.float16, torch.float32


def types_of(first, rest, *, last):
    return {first.dtype, rest[0].dtype, last.dtype}, rest[1].dtype


@pytest.mark.parametrize("registered", [False, True], ids=["decorated", "registered"])
@pytest.mark.parametrize(
    ("kind", "given", "expected"),
    [("half", F32, F16), ("float", F16, F32), ("promote", F32, F32), ("promote", F16, F16)],
)
def test_a_function_gets_its_type_only_while_casts_are_on(kind, given, expected, registered):
    module = types.SimpleNamespace(function=types_of)
    if registered:
        getattr(amp, f"register_{kind}_function")(module, "function")
    else:
        module.function = getattr(amp, f"{kind}_function")(types_of)

    def call():
        x = torch.ones(1)
        return module.function(x.half(), [x.to(given), x.long()], last=x.to(given))

    untouched = ({F16, given}, torch.int64)
    assert call() == untouched
    initialized(mlp())
    assert call() == ({expected}, torch.int64)
    with amp.disable_casts():
        assert call() == untouched
    initialized(mlp(), opt_level="O2")
    assert call() == untouched


def test_registering_one_of_torchs_functions_overrules_the_policy(monkeypatch):
    for name in ("matmul", "exp"):
        monkeypatch.setattr(torch, name, getattr(torch, name))
    amp.register_half_function(torch, "matmul")
    amp.register_float_function(torch, "matmul")
    amp.register_half_function(torch, "exp")
    values = torch.randn(4, 4)
    model = Weight(values, lambda w: (torch.matmul(w, w), torch.exp(w).dtype, (w @ w).dtype))
    product, *types_inside = amp.initialize(model, verbosity=0)()
    assert_identical(product, values @ values)
    assert types_inside == [F16, F16]
    with pytest.raises(ValueError, match="'torch' has no function 'matmull'"):
        amp.register_half_function(torch, "matmull")


def test_disable_casts_leaves_types_alone_inside_and_around_a_model():
    def forward(weight):
        with amp.disable_casts():
            inside = (weight @ weight).dtype, weight.half().exp().dtype
        return *inside, (weight @ weight).dtype

    model = amp.initialize(Weight(torch.ones(2, 2), forward), verbosity=0)
    assert model() == (F32, F16, F16)
    with amp.disable_casts():
        assert model() == (F32, F16, F32)


def test_the_first_interface_casts_everywhere_and_skips_overflows():
    model = Weight(torch.ones(1, 2), lambda weight: F.linear(torch.ones(2), weight))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    handle = amp.init()
    assert (handle.is_active(), model().dtype) == (True, F16)
    for expected in (1, 0.75):  # The first scale is past fp16's range.
        optimizer.zero_grad()
        with handle.scale_loss(model().sum(), optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        assert model.weight.tolist() == [[expected] * 2]
    with handle._disable_casts():
        assert model().dtype == F32
    handle = amp.init(enabled=False)
    loss = model()
    with handle.scale_loss(loss, optimizer) as scaled:
        assert (scaled is loss, loss.dtype) == (True, F32)


def test_a_wrapped_optimizer_has_a_scale_for_each_loss():
    model = Weight(torch.ones(1), lambda weight, factor: weight.sum() * factor)
    optimizer = amp.init().wrap_optimizer(torch.optim.SGD(model.parameters(), lr=1), num_loss=2)
    seen = []
    for factors in [(1, math.inf), (1, 2)]:
        optimizer.zero_grad()
        for factor in factors:
            with optimizer.scale_loss(model(factor)) as scaled:
                scaled.backward()
            seen.append(scaled.item() / factor)
        optimizer.step()
    assert (seen[2:], model.weight.item()) == ([65536, 32768], -2)
