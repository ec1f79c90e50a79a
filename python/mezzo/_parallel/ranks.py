"""One check of the gradients for all the processes that take a step."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import distributed

from mezzo._extension import native, outside_regions


@dataclasses.dataclass(eq=False)
class PassCounter:
    """The forward passes through one wrapper that every process is known to have made."""

    passes: int = 0


@dataclasses.dataclass
class _Meeting:
    group: Any
    device: torch.device
    passes: int = 0  # Of its counter, at the last check.


class Ranks:
    """The processes of the optimizers that share a `StepControl`.

    Each adds up the squares of its gradients as if all shards were like its own, so that the mean
    over the processes is the global sum. Where they hold the same gradients, it is that of each.
    """

    def __init__(self, control: native.StepControl) -> None:
        self._control = control
        self._each_step: dict[Any, _Meeting] = {}  # By process group.
        self._after_passes: dict[PassCounter, _Meeting] = {}
        self._meshes: set[Any] = set()
        self._shard_counts: dict[int, dict[native.Parameter, int]] = {}  # For each member.

    def add_group(self, group: Any, device: torch.device) -> None:
        self._each_step.setdefault(group, _Meeting(group, device))

    def set_shards(self, member: int, shards: list[tuple[Any, native.Parameter]]) -> None:
        self._shard_counts[member] = {parameter: _count_shards(w) for w, parameter in shards}
        for weight, _ in shards:
            self._add_mesh(weight.device_mesh)

    def _add_mesh(self, mesh: Any) -> None:
        if mesh not in self._meshes:
            self._meshes.add(mesh)
            is_world = mesh.ndim > 1 and mesh.size() == distributed.get_world_size()
            for group in [distributed.group.WORLD] if is_world else mesh.get_all_groups():
                self.add_group(group, torch.device(mesh.device_type))

    def add_group_after_passes(
        self, counter: PassCounter, group: Any, device: torch.device
    ) -> None:
        self._after_passes.setdefault(counter, _Meeting(group, device))

    def measure(self) -> Callable[[list[native.Parameter]], torch.Tensor] | None:
        """What the step takes to sum the squares of the gradients. One process needs nothing."""
        return self._sum_of_squares if self._each_step or self._after_passes else None

    def norm(self, parameters: list[native.Parameter]) -> float:
        """Of gradients among which some are sharded, outside a step. Every process must call it."""
        return self._sum_over(self._each_step, parameters).sqrt().item()

    def _sum_of_squares(self, parameters: list[native.Parameter]) -> torch.Tensor:
        meetings = dict(self._each_step)
        for counter, meeting in self._after_passes.items():
            if meeting.passes != counter.passes:
                meeting.passes = counter.passes
                meetings.setdefault(meeting.group, meeting)
        return self._sum_over(meetings, parameters)

    def _sum_over(
        self, meetings: dict[Any, _Meeting], parameters: list[native.Parameter]
    ) -> torch.Tensor:
        counts = {p: count for own in self._shard_counts.values() for p, count in own.items()}
        by_count: dict[int, list[native.Parameter]] = {}
        for parameter in parameters:
            by_count.setdefault(counts.get(parameter, 1), []).append(parameter)

        def add_up() -> torch.Tensor:
            squares = torch.zeros((), dtype=torch.float64, device="cpu")
            for count, alike in by_count.items():
                squares = squares + count * native.sum_of_squares(alike)
            for meeting in meetings.values():
                squares = self._mean(squares, meeting)
            return squares

        return outside_regions(add_up)

    def _mean(self, squares: torch.Tensor, meeting: _Meeting) -> torch.Tensor:
        """The same all-reduce finds out whether the processes have one scale. Nothing waits."""
        exponent = math.log2(self._control.stats().loss_scale)
        sums = torch.empty(3, dtype=torch.float64, device=meeting.device)
        # Assigning would be a copy from the host, which waits.
        sums[0].fill_(squares)
        sums[1].fill_(exponent)
        sums[2].fill_(exponent**2)
        differed = sums[0] < 0
        distributed.all_reduce(sums, group=meeting.group)
        mean, mean_exponent, mean_square = sums / meeting.group.size()
        return torch.where(differed | (mean_square - mean_exponent**2 > 1e-9), -math.inf, mean)


def _count_shards(weight: Any) -> int:
    sizes = zip(weight.device_mesh.shape, weight.placements, strict=True)
    return math.prod(size for size, placement in sizes if placement.is_shard())
