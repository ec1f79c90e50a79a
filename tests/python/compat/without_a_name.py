"""Takes a name away from torch in a forked process, and then trains and uses its feature."""

import importlib
import inspect
import json
import multiprocessing
import os
import traceback
import warnings

import torch
import torch._dynamo
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import mezzo
from mezzo._compat import patching

X = torch.ones(1)


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(1, 1, bias=False)
        nn.init.ones_(self.weight)

    def forward(self, x):
        return super().forward(x) * 1


def train():
    model = Layer()
    model, optimizer = mezzo.initialize(model, torch.optim.SGD(model.parameters(), lr=2**-12))
    for _ in range(3):
        with mezzo.scale_loss(model(X).sum(), optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert mezzo.fp32_state_dict(model)["weight"].item() == 1 - 3 * 2**-12
    return model, optimizer


def in_a_group(function):
    def run():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
        function()

    return run


def with_a_hook():
    model = Layer()
    model.register_forward_hook(print)
    mezzo.initialize(model)


def checkpointed():
    with mezzo.autocast("bf16"):
        checkpoint(torch.sin, X.clone().requires_grad_(), use_reentrant=True)


def replicated():
    assert ending_of(lambda: nn.parallel.DistributedDataParallel(Layer())) == "passed"
    nn.parallel.DistributedDataParallel(train()[0])


def sharded():
    model = fully_shard(Layer())
    mezzo.initialize(model)


def clipped():
    model = Layer()
    model, optimizer = mezzo.initialize(model, torch.optim.SGD(model.parameters()), dtype="fp16")
    with mezzo.scale_loss(model(X).sum() / 4, optimizer) as scaled:
        scaled.backward()
    warnings.simplefilter("error")
    nn.utils.clip_grad_norm_(model.parameters(), 1)


def hooked():
    def hook(layer, inputs, output):
        output.register_hook(lambda gradient: None)

    model = Layer()
    model.register_forward_hook(hook)
    mezzo.initialize(model, torch.optim.SGD(model.parameters()), dtype="fp16")[0](X)


USES = {
    "GRADIENT_HOOKS": hooked,
    "CLIPPING": clipped,
    "CHECKPOINTING": checkpointed,
    "COMPILE": lambda: torch.compile(train()[0], backend="eager")(X),
    "DDP": in_a_group(replicated),
    "DISTRIBUTED_CHECKPOINT": lambda: get_optimizer_state_dict(*train()),
    "FSDP": in_a_group(sharded),
    "MODULE_HOOKS": with_a_hook,
    "MOVING": lambda: train()[0].to("cpu"),
    "PARAMETRIZE": lambda: mezzo.initialize(nn.utils.parametrizations.weight_norm(Layer())),
}


def rename(name):
    """As a later torch might: its own code goes on working, under another name for the thing."""
    while target := patching.find(name):
        owner, attribute = target
        if isinstance(owner, type):
            owner = next(base for base in owner.__mro__ if attribute in vars(base))
        value, new = vars(owner)[attribute], f"{attribute}_renamed"
        delattr(owner, attribute)
        setattr(owner, new, value)
        module = importlib.import_module(getattr(owner, "__module__", owner.__name__))
        classes = [each for each in vars(module).values() if isinstance(each, type)]
        for holder in (module, *classes):
            functions = list(filter(inspect.isfunction, vars(holder).values()))
            for function in (*functions, *map(inspect.unwrap, functions)):
                if inspect.isfunction(function) and function.__globals__ is vars(module):
                    names = [new if n == attribute else n for n in function.__code__.co_names]
                    function.__code__ = function.__code__.replace(co_names=tuple(names))


def ending_of(function):
    try:
        function()
    except Exception:
        return traceback.format_exc()
    return "passed"


def without(feature, name):
    rename(name)
    return ending_of(train), ending_of(USES[feature])


def main(cases):
    torch.set_num_threads(1)
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        endings = pool.starmap(without, cases, chunksize=1)
    print(json.dumps({name: ending for (_, name), ending in zip(cases, endings, strict=True)}))
