"""Finds the fewest sites that have to move to fp32, and confirms each choice by a run.

1. While a run fails, move the sites that the strongest of its symptoms points to.
2. Take back what is not needed: in groups, which are halved where the run fails again.

Rules for the sites of step 1 are guesses. Only those that step 2 leaves become findings.
"""

import dataclasses
from collections.abc import Iterable, Iterator

from mezzo._config.policy import Policy
from mezzo._diagnose import symptoms
from mezzo._diagnose.record import Site
from mezzo._diagnose.rules import policy_with, redundant_weights
from mezzo._diagnose.runs import Run, Runner
from mezzo._diagnose.symptoms import Finding
from mezzo._diagnose.updates import too_small

_MOST_ROUNDS = 6
# In a model with this many multiplications or weights, a run is no longer as good as free.
_LARGE = 2e8, 5e6
_MOST_RUNS = {"large": 10, "small": 60}


@dataclasses.dataclass
class Outcome:
    findings: list[Finding]
    policy: Policy
    first: Run  # Under the policy that was given.
    last: Run  # Under `policy`.
    telling: Run  # The first detailed run without NaN or infinity, or else the last one.


def _by_site(findings: Iterable[Finding]) -> dict[Site, Finding]:
    """The first of each site."""
    found: dict[Site, Finding] = {}
    for finding in findings:
        found.setdefault(finding._site, finding)
    return found


def _has_broken(run: Run) -> bool:
    return symptoms.first_broken(run.record.calls.values()) is not None


class Search:
    def __init__(self, runner: Runner, policy: Policy) -> None:
        self._runner, self._given = runner, policy
        # `initialize` refuses a weight that does not fit, so these have to move in every run.
        weights = [site for site in runner.original.weights if runner.original.level != "O1"]
        stored = set(weights) - redundant_weights(policy, weights, runner)
        self._required = _by_site(symptoms.overflows(runner, stored))
        self._margin: dict[Site, Finding] = {}
        self._rounds: list[dict[Site, Finding]] = []
        self._failed: list[Policy] = []
        sizes = sum(runner.work.values()), sum(w.numel() for w in runner.original.weights.values())
        self._is_large = any(size > limit for size, limit in zip(sizes, _LARGE, strict=True))

    def run(self) -> Outcome:
        runs = [self._runner.run(self._policy({}), detailed=True)]
        # Another batch may push these over the limit too.
        self._margin = _by_site(symptoms.overflows(self._runner, runs[0].narrow, share=0.5))
        if frozen := _by_site(too_small(self._runner, runs[0].narrow - runs[0].drowned)):
            self._required |= frozen
            runs.append(self._runner.run(self._policy({}), detailed=True))
        start = runs[-1]
        moved: dict[Site, Finding] = {}
        while not runs[-1].passed and (suspects := self._suspects(runs[-1], moved)):
            self._failed.append(self._policy(moved))
            self._rounds.append(suspects)
            moved |= suspects
            runs.append(self._runner.run(self._policy(moved), detailed=True))
        telling = next((run for run in runs if not _has_broken(run)), runs[-1])
        if not runs[-1].passed:
            findings = [*self._required.values(), *self._evident(start)]
            return Outcome(findings, self._policy({}), runs[0], start, telling)
        moved, last = self._pruned(moved, runs[-1])
        findings = self._findings(moved) + list(symptoms.below_scale_one(self._runner, last))
        return Outcome(findings, self._policy(moved), runs[0], last, telling)

    def _with_extras(self, moved: dict[Site, Finding]) -> dict[Site, Finding]:
        overflows = any((f.phase, f.kind) == ("forward", "overflow") for f in moved.values())
        margin = self._margin if overflows else {}
        return self._required | moved | {s: f for s, f in margin.items() if s not in moved}

    def _policy(self, moved: dict[Site, Finding]) -> Policy:
        return policy_with(self._given, list(self._with_extras(moved)), self._runner)

    def _suspects(self, run: Run, moved: dict[Site, Finding]) -> dict[Site, Finding]:
        runner, reach = self._runner, 8 << len(self._rounds)
        detail = "no smaller change was found that meets the tolerance"
        everything = (
            Finding(*site, "forward", "rounding", detail)
            for site in dict.fromkeys(site for site, _ in run.record.calls)
            if site in run.narrow
        )
        leads: list[Iterator[Finding]] = [
            symptoms.overflows(runner, run.narrow),
            self._in_forward(run, symptoms.before_a_breakdown(runner, run, reach)),
            self._in_forward(run, symptoms.before_a_jump(runner, run, reach)),
            symptoms.gradients_out_of_range(runner, run),
            symptoms.before_a_breakdown(runner, run, reach),
            symptoms.before_a_jump(runner, run, reach),
            symptoms.most_sensitive(runner, run, symptoms.before_the_growth(runner, run)),
            symptoms.most_sensitive(runner, run, run.narrow),
        ]
        if len(self._rounds) > _MOST_ROUNDS + 2:
            return {}
        for lead in [*leads, everything] if len(self._rounds) < _MOST_ROUNDS else [everything]:
            if suspects := _by_site(finding for finding in lead if finding._site not in moved):
                return suspects
        return {}

    def _in_forward(self, run: Run, lead: Iterator[Finding]) -> Iterator[Finding]:
        """Nothing that backward shows can be trusted while forward is wrong."""
        return lead if max(run.errors[:2]) > self._runner.tolerance else iter(())

    def _evident(self, run: Run) -> Iterator[Finding]:
        """What is worth telling of a run that no policy has cured."""
        yield from symptoms.overflows(self._runner, run.narrow)
        found = symptoms.first_broken(run.record.calls.values())
        if found and max(run.errors) == float("inf"):
            detail = "the first value that is not finite comes up here"
            yield Finding(*found[0].site, found[1], "overflow", detail)
        elif growths := symptoms.growths(self._runner, run):
            worst = max(growths, key=lambda growth: growth.size)
            detail = f"the error grows the most here, to {symptoms.percent(worst.after)}"
            yield Finding(*worst.key[0], worst.phase, "rounding", detail)

    def _pruned(self, moved: dict[Site, Finding], last: Run) -> tuple[dict[Site, Finding], Run]:
        runner = self._runner
        budget = _MOST_RUNS["large" if self._is_large else "small"]
        groups = self._groups(moved)
        while groups and runner.runs < budget:
            group = groups.pop(0)
            fewer = {site: finding for site, finding in moved.items() if site not in group}
            policy = self._policy(fewer)
            if policy == self._policy(moved):
                moved = fewer
            elif policy not in self._failed and (run := runner.run(policy, detailed=False)).passed:
                moved, last = fewer, run
            elif len(group) > 1:
                halves = [group[: len(group) // 2], group[len(group) // 2 :]]
                groups = groups + halves if self._is_large else halves + groups
        return moved, last

    def _groups(self, moved: dict[Site, Finding]) -> list[list[Site]]:
        """Products first, as they gain the most. Then the earliest, as far from a fault."""
        work = self._runner.work
        sites = [site for site in self._runner.calls if site in moved]
        sites += [site for site in moved if site not in work]
        if self._is_large:  # No run is spent on what is known to overflow.
            sites = [site for site in sites if moved[site].kind != "overflow"]
        products = [site for site in sites if work.get(site)]
        return [g for g in (products, [site for site in sites if not work.get(site)]) if g]

    def _findings(self, moved: dict[Site, Finding]) -> list[Finding]:
        kept = self._with_extras(moved)
        needless = redundant_weights(self._given, list(kept), self._runner) - set(self._required)
        for suspects in self._rounds:
            # Where values first leave the range is the cause, also if it needs no rule.
            origin = next(iter(suspects.values()))
            is_cause = origin.phase == "backward" or origin.kind == "underflow"
            if is_cause and origin.module and any(site in moved for site in suspects):
                kept.setdefault(origin._site, origin)
        order: Iterable[Site] = (*self._required, *(s for r in self._rounds for s in r), *kept)
        return [kept[s] for s in dict.fromkeys(order) if s in kept and s not in needless]
