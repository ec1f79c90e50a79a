"""Compares the optimizer's steps with the spacing of the numbers that hold the weights."""

import dataclasses
import math

import torch

from mezzo._diagnose.record import Site
from mezzo._diagnose.runs import Runner
from mezzo._diagnose.symptoms import Finding
from mezzo._extension import native

USUAL_STEP = 1e-4  # Of Adam and its like, where no optimizer is known.
# Rounding at random keeps a step on average, but one this much too small drowns in its noise.
_TOO_RARE = 256


@dataclasses.dataclass(frozen=True)
class Update:
    site: Site
    step: float
    weight: native.Summary

    def lost(self, roundoff: float) -> int:
        """The number of elements for which the step is less than half the spacing."""
        first = math.floor(math.log2(self.step / roundoff)) + 1 - native.Summary.lowest_exponent
        return sum(self.weight.exponents[max(first, 0) :])


def updates(runner: Runner, sites: set[Site]) -> list[Update]:
    """Of the weights among `sites` that are trained."""
    groups = {
        weight: (state.optimizer, group)
        for state in runner.original.optimizers
        for group in state.optimizer.param_groups
        for weight in group["params"]
    }
    found = []
    for site, value in runner.reference.weights.items():
        gradient, weight = value.gradient, runner.original.weights[site]
        if not (site in sites and value.summary and gradient and gradient.largest):
            continue
        step = 0 if groups else USUAL_STEP
        if weight in groups:
            optimizer, group = groups[weight]
            step = float(group.get("initial_lr") or group.get("lr") or 0)  # Past any warm-up.
            if isinstance(optimizer, torch.optim.SGD):
                typical = gradient.norm / math.sqrt(gradient.size - gradient.zeros)
                step *= typical / max(1 - group["momentum"], 0.01)
        if step > 0:
            found.append(Update(site, step, value.summary))
    return found


def too_small(runner: Runner, sites: set[Site]) -> list[Finding]:
    """Only O3 has no masters."""
    if runner.original.level != "O3" or not runner.original.optimizers:
        return []
    return [
        Finding(
            *update.site,
            "update",
            "rounding",
            f"a step of {update.step:.2g} moves most of its values less than once in "
            f"{2 * _TOO_RARE} steps; O2 would keep it",
        )
        for update in updates(runner, sites)
        if update.lost(runner.format.eps / 2 / _TOO_RARE) > update.weight.size / 2
    ]
