"""FSDP2 under a trainer that calls `fully_shard` itself.

The shards are the masters. So the model stays plain and in fp32 until it has been sharded, and
its optimizers are taken over only once they hold the shards.
"""

from collections.abc import Iterable

from torch import nn
from torch.optim import Optimizer

from mezzo._extension import NARROW
from mezzo._modules.state import module_state
from mezzo._parallel.fsdp import gathered_weights, is_sharded_model
from mezzo._train.restore import restore
from mezzo._trainers import pretrained
from mezzo._trainers.recipe import Recipe


def make_ready(recipe: Recipe, model: nn.Module) -> None:
    """For a model that is about to be sharded, unless it is already."""
    recipe.check_sharding()
    if is_sharded_model(model):
        recipe.prepare_model(model)  # Puts the shards back, if an evaluation has gathered them.
        return
    if any(map(module_state, model.modules())):  # As for an evaluation before the training.
        recipe.prepare_model(model)  # Refuses other settings.
        restore(model)
    # A frozen first weight in 16 bits would make `from_pretrained` round the trained ones.
    keeps_base = pretrained.has_adapters(model)
    for weight in model.parameters():
        is_plain = type(weight) is nn.Parameter
        if is_plain and weight.dtype in NARROW and (weight.requires_grad or not keeps_base):
            weight.data = weight.data.float()


def hold_shards(optimizers: Iterable[Optimizer], model: nn.Module) -> None:
    """After an evaluation a model lists its gathered weights, which no step must update."""
    shards = gathered_weights(model)
    for group in (group for each in optimizers if shards for group in each.param_groups):
        group["params"][:] = [shards.get(weight, weight) for weight in group["params"]]
