"""One verdict on a step for all the processes that take it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import distributed

from mezzo._extension import native
from mezzo._replicas import Replica


@dataclasses.dataclass
class _Team:
    group: Any
    device: torch.device
    passes: int = 0  # Of a replica, at the last verdict.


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

    def measure(self) -> Callable[[list[native.Parameter]], float] | None:
        """What `judge` and `inspect` take. One process needs nothing."""
        return self._sum_of_squares if self._teams or self._replicas else None

    def _sum_of_squares(self, parameters: list[native.Parameter]) -> float:
        counts = {p: count for own in self._shard_counts.values() for p, count in own.items()}
        by_count: dict[int, list[native.Parameter]] = {}
        for parameter in parameters:
            by_count.setdefault(counts.get(parameter, 1), []).append(parameter)
        squares: float = sum(n * native.sum_of_squares(alike) for n, alike in by_count.items())
        teams = dict(self._teams)
        for replica, team in self._replicas.items():
            if team.passes != replica.passes:
                team.passes = replica.passes
                teams.setdefault(team.group, team)
        for team in teams.values():
            squares = self._mean(squares, team)
        return squares

    def _mean(self, squares: float, team: _Team) -> float:
        """The same all-reduce finds out whether the processes have one scale."""
        scale = self._control.stats()[0]
        exponent = math.log2(scale)
        sums = torch.tensor(
            [squares, exponent, exponent**2], dtype=torch.float64, device=team.device
        )
        caller = native.leave_regions()
        try:
            distributed.all_reduce(sums, group=team.group)
        finally:
            caller.restore()
        mean, mean_exponent, mean_square = (total / team.group.size() for total in sums.tolist())
        if mean_square - mean_exponent**2 > 1e-9:
            raise RuntimeError(
                f"the processes have different loss scales (here {scale}), so their gradients "
                f"cannot be averaged. No step was taken. Pass the same loss_scale, and load the "
                f"optimizer's checkpoint, on every rank"
            )
        return float(mean)
