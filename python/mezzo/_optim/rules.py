"""Which optimizers have a fused step, and by which rule of `src/kernels/step/rules`."""

from collections.abc import Callable
from typing import Any

from torch import optim

# By exact class, because a subclass may have changed the rule.
_RULES: dict[type[optim.Optimizer], str] = {
    optim.Adagrad: "Adagrad",
    optim.Adam: "Adam",
    optim.AdamW: "Adam",
    optim.RMSprop: "RMSprop",
    optim.SGD: "SGD",
}
_CONDITIONS: dict[type[optim.Optimizer], Callable[[Any], bool]] = {
    # torch starts each sum from the constructor's value, and the rule from the group's.
    optim.Adagrad: lambda adagrad: all(
        group["initial_accumulator_value"] == adagrad.defaults["initial_accumulator_value"]
        for group in adagrad.param_groups
    ),
}


def inherit_rule(
    subclass: type[optim.Optimizer], when: Callable[[Any], bool] | None = None
) -> None:
    """Says that a subclass steps as its base does, always or `when` an instance meets that test."""
    _RULES[subclass] = _RULES[subclass.__mro__[1]]
    if when is not None:
        _CONDITIONS[subclass] = when


def rule_of(optimizer: optim.Optimizer) -> str | None:
    condition = _CONDITIONS.get(type(optimizer))
    return _RULES.get(type(optimizer)) if condition is None or condition(optimizer) else None


def descends_from_torch(optimizer: optim.Optimizer) -> bool:
    """Whether its state is laid out by one of the optimizers in `torch.optim`."""
    bases = (cls for cls in type(optimizer).__mro__ if cls is not optim.Optimizer)
    return any(cls.__module__.startswith("torch.optim.") for cls in bases)


def may_reevaluate(optimizer: optim.Optimizer) -> bool:
    """Whether its step may call a closure more than once."""
    is_foreign = not type(optimizer).__module__.startswith("torch.optim.")
    return isinstance(optimizer, optim.LBFGS) or (is_foreign and rule_of(optimizer) is None)
