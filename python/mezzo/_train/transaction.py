"""Changes models and optimizers wholly or not at all."""

from collections.abc import Callable, Collection

from torch import Tensor, nn
from torch.optim import Optimizer

from mezzo._extension import native
from mezzo._masters.flat_weights import kept_flat
from mezzo._masters.gradient_hooks import give_hooks_back
from mezzo._masters.weights import find_parameter, own_weights, weights_of
from mezzo._modules.state import models_among, module_state
from mezzo._snapshot import Snapshot


def change_together(
    change: Callable[[native.Retyping], None],
    modules: Collection[nn.Module],
    optimizers: Collection[Optimizer],
) -> None:
    """No context manager, because Ctrl-C can land between a block and its exit."""
    states = [state for state in map(module_state, modules) if state is not None]
    attributes = Snapshot([*modules, *states, *optimizers])
    trainers = {model: set(model.optimizers) for model in models_among(modules)}
    weights: set[Tensor] = {weight for module in modules for weight in own_weights(module).values()}
    weights.update(*map(weights_of, optimizers))
    new = [weight for weight in weights if find_parameter(weight) is None]
    retyping = native.Retyping()
    try:
        change(retyping)
        retyping.commit()
    except BaseException:
        if not retyping.committed:
            attributes.put_back()
            for model, earlier in trainers.items():
                model.optimizers &= earlier
            for weight in new:
                give_hooks_back(weight)
                if (parameter := find_parameter(weight)) is not None:
                    parameter.unwatch()
            with kept_flat(modules):
                retyping.undo()
        raise
