"""One step of many real architectures is about as close to fp32 as under `torch.autocast`."""

import copy
import functools

import pytest
import torch

import mezzo
from architectures import ARCHITECTURES
from toys import backward, true_gradients

pytestmark = pytest.mark.filterwarnings(
    "ignore:`torch.jit.script` is deprecated", "ignore:Initializing zero-element tensors"
)

QUICK = {"mixtral", "t5", "swin", "timm-test_resnet"}
# How many times autocast's distance from fp32 a level may have. At O2 the embeddings, the residual
# stream and the weights' gradients have 16 bits too.
FACTORS = {"O1": 2, "O2": 3}
# autocast raises on this one's mask, so the next version gives its distances.
YARDSTICKS = {"deberta": "deberta-v2"}
# Without masters, rounding would swamp such an update. With the usual `eps`, it would be only the
# gradient's sign.
ADAM = functools.partial(torch.optim.AdamW, lr=1e-4, eps=1e-4)
SCALE = 1024
DRAWS = 8


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def results(start, loss, gradients, state):
    """The loss, the whole gradient, the whole update, and each weight's gradient by its name."""
    weights = dict(start.named_parameters())
    each = {name: g for name, g in zip(weights, gradients, strict=True) if g is not None}
    update = flat(state[name] - w for name, w in weights.items() if w.requires_grad)
    return {"loss": loss.detach(), "gradient": flat(each.values()), "update": update} | each


@functools.lru_cache(maxsize=2 * DRAWS)
def built(name, seed):
    torch.manual_seed(seed)
    return ARCHITECTURES[name]()


@functools.lru_cache(maxsize=4 * DRAWS)
def torch_step(name, seed, dtype):
    start, loss_of = built(name, seed)
    model = copy.deepcopy(start)
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        loss = loss_of(model).float()
    (loss * SCALE).backward()
    gradients = [None if w.grad is None else w.grad.div_(SCALE) for w in model.parameters()]
    ADAM(model.parameters()).step()
    return results(start, loss, gradients, model.state_dict())


def mezzo_step(name, seed, dtype, level):
    start, loss_of = built(name, seed)
    model = copy.deepcopy(start)
    settings = {"opt_level": level, "dtype": dtype, "policy": mezzo.Policy(unknown="error")}
    _, optimizer = mezzo.initialize(model, ADAM(model.parameters()), loss_scale=SCALE, **settings)
    loss = loss_of(model)
    backward(loss, optimizer)
    gradients = true_gradients(optimizer)
    optimizer.step()
    return results(start, loss, gradients, mezzo.fp32_state_dict(model))


def distances(take_step, name, seeds):
    """Relative to fp32. A true gradient of 0, as of a key's bias, is measured against them all."""
    steps = [take_step(name, seed) for seed in seeds]
    exact = [torch_step(name, seed, None) for seed in seeds]
    assert steps[0].keys() == exact[0].keys()
    least = flat(step["gradient"] for step in exact).norm() / 1e5
    found = {}
    for key in exact[0]:
        actual, expected = (flat(step[key] for step in side) for side in (steps, exact))
        size = expected.norm() + (0 if key in {"loss", "update"} else least)
        found[key] = (actual.dist(expected) / size).item()
    return found


def excesses(name, dtype, level, seeds):
    """What is further from fp32 than allowed, as a multiple of autocast's distance."""
    ours = distances(functools.partial(mezzo_step, dtype=dtype, level=level), name, seeds)
    theirs = distances(lambda *draw: torch_step(*draw, dtype), YARDSTICKS.get(name, name), seeds)
    # autocast's own can be small by luck. The errors in the loss may cancel. One weight's gradient
    # may rest on a few flipped ReLUs, whose share is about `eps`, and whose error is its root.
    eps = torch.finfo(dtype).eps
    floors = {"loss": eps / 2, "gradient": 0, "update": 0}
    ratios = {key: ours[key] / max(theirs.get(key, 0), floors.get(key, eps**0.5)) for key in ours}
    return {key: ratio for key, ratio in ratios.items() if not ratio <= FACTORS[level]}


@pytest.fixture(
    scope="module",  # So that the tests of one architecture follow each other.
    params=[pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in ARCHITECTURES],
)
def name(request):
    return request.param


@pytest.mark.parametrize("level", FACTORS)
def test_a_step_is_about_as_close_to_fp32_as_under_autocast(name, level, dtype, route):
    """One draw of the weights can be unlucky. Pooled with others, luck fades and a fault stays."""
    if excesses(name, dtype, level, [0]):
        assert not excesses(name, dtype, level, range(DRAWS))
