"""One check on a step for all the processes that take it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import distributed

from mezzo._extension import native
from mezzo._parallel.ddp import Replica


@dataclasses.dataclass
class _Team:
    group: Any
    device: torch.device
    passes: int = 0  # Of a replica, at the last check.


class Ranks:
    """The processes of the optimizers that share a `StepControl`.

    Each adds up the squares of its gradients as if all shards were like its own, so that the mean
    over the processes is the global sum. Where they hold the same gradients, it is that of each.
    """

    def __init__(self, control: native.StepControl) -> None:
        self._control = control
        self._teams: dict[Any, _Team] = {}  # Those that meet at each step.
        self._replicas: dict[Replica, _Team] = {}  # Those that meet after a forward pass.
        self._meshes: set[Any] = set()
        self._shard_counts: dict[int, dict[native.Parameter, int]] = {}  # For each member.

    def add_group(self, group: Any, device: torch.device) -> None:
        self._teams.setdefault(group, _Team(group, device))

    def set_shards(self, member: int, shards: list[tuple[Any, native.Parameter]]) -> None:
        self._shard_counts[member] = {parameter: w._spec.num_shards for w, parameter in shards}
        for weight, _ in shards:
            self._add_mesh(weight.device_mesh)

    def _add_mesh(self, mesh: Any) -> None:
        if mesh not in self._meshes:
            self._meshes.add(mesh)
            is_world = mesh.ndim > 1 and mesh.size() == distributed.get_world_size()
            for group in [distributed.group.WORLD] if is_world else mesh.get_all_groups():
                self.add_group(group, torch.device(mesh.device_type))

    def add_replica(self, replica: Replica, group: Any, device: torch.device) -> None:
        self._replicas.setdefault(replica, _Team(group, device))

    def measure(self) -> Callable[[list[native.Parameter]], torch.Tensor] | None:
        """What `judge` and `inspect` take. One process needs nothing."""
        return self._sum_of_squares if self._teams or self._replicas else None

    def _sum_of_squares(self, parameters: list[native.Parameter]) -> torch.Tensor:
        counts = {p: count for own in self._shard_counts.values() for p, count in own.items()}
        by_count: dict[int, list[native.Parameter]] = {}
        for parameter in parameters:
            by_count.setdefault(counts.get(parameter, 1), []).append(parameter)
        teams = dict(self._teams)
        for replica, team in self._replicas.items():
            if team.passes != replica.passes:
                team.passes = replica.passes
                teams.setdefault(team.group, team)
        caller = native.leave_regions()
        try:
            squares = torch.zeros((), dtype=torch.float64, device="cpu")
            for count, alike in by_count.items():
                squares = squares + count * native.sum_of_squares(alike)
            for team in teams.values():
                squares = self._mean(squares, team)
        finally:
            caller.restore()
        return squares

    def _mean(self, squares: torch.Tensor, team: _Team) -> torch.Tensor:
        """The same all-reduce finds out whether the processes have one scale. Nothing waits."""
        exponent = math.log2(self._control.stats()[0])
        sums = torch.empty(3, dtype=torch.float64, device=team.device)
        # Assigning would be a copy from the host, which waits.
        sums[0].fill_(squares)
        sums[1].fill_(exponent)
        sums[2].fill_(exponent**2)
        differed = sums[0] < 0
        distributed.all_reduce(sums, group=team.group)
        mean, mean_exponent, mean_square = sums / team.group.size()
        return torch.where(differed | (mean_square - mean_exponent**2 > 1e-9), -math.inf, mean)
