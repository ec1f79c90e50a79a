"""Reads the traces of a failed run and of fp32 for the sites that may be at fault."""

import dataclasses
import math
import re
import statistics
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mezzo._diagnose.record import OUTSIDE, Call, Site, Value
from mezzo._diagnose.runs import KINKS, Run, Runner, Scales
from mezzo._extension import native
from mezzo._pickles import public_in


@public_in("mezzo.pickling")
@dataclasses.dataclass(frozen=True)
class Finding:
    """One thing that goes wrong, and where."""

    module: str  # The path. Empty for the model itself.
    op: str  # Or the name of one of the module's weights.
    phase: str  # "forward", "backward" or "update".
    kind: str  # "overflow", "underflow", "rounding" or "fp32".
    detail: str

    @property
    def _site(self) -> Site:
        return Site(self.module, self.op)


class Growth(NamedTuple):
    """How the relative error changes across one call."""

    key: tuple[Site, int]
    phase: str
    before: float
    after: float
    size: float


def power(scale: float) -> str:
    return f"2^{math.log2(scale):.4g}"


def largest(values: Iterable[Value]) -> float:
    return max((value.summary.largest for value in values if value.summary), default=0)


def overflows(runner: Runner, sites: set[Site], share: float = 1) -> Iterator[Finding]:
    """Where a value passes `share` of the format's range. The ops that follow it need no rule."""
    limit = runner.format.max * share
    for site, calls in runner.calls.items():
        for call in calls if site in sites else ():
            given, made = largest(call.inputs), largest(call.outputs)
            if max(given, made) > limit and (call.work or given <= limit):
                subject = "it" if site.is_weight else f"its {'result' if made > limit else 'input'}"
                detail = (
                    f"{subject} reaches {made if made > limit else given:.3g}, "
                    f"{'past' if share == 1 else 'close to'} the limit of {runner.format.max:.5g}"
                )
                yield Finding(*site, "forward", "overflow", detail)
                break


def gradients_out_of_range(runner: Runner, run: Run) -> Iterator[Finding]:
    """Those that do not fit at the loss scale, among all allowed, at which the least work moves."""
    scales = {s: fit for s, fit in runner.scales.items() if s in run.narrow - run.drowned}

    def misfits(scale: float) -> list[Site]:
        return [site for site, fit in scales.items() if not fit.lowest <= scale <= fit.highest]

    allowed = [runner.scaling.init_scale]
    while allowed[-1] / 2 >= max(runner.scaling.min_scale, min(run.scale, 1)):
        allowed.append(allowed[-1] / 2)
    scale = min(allowed, key=lambda s: sum(runner.work[site] + 1 for site in misfits(s)))
    for site in reversed(misfits(scale)):
        yield _out_of_range(site, scales[site], scale, run.lost)


def below_scale_one(runner: Runner, run: Run) -> Iterator[Finding]:
    """The first true gradient that overflows. A dynamic scale copes, after many skipped steps."""
    for site, fit in reversed(runner.scales.items()):
        if site in run.narrow and fit.highest < 1:
            yield _out_of_range(site, fit, 1, [])
            return


def _out_of_range(site: Site, fit: Scales, scale: float, lost: list[Site]) -> Finding:
    if fit.highest < scale:
        detail = f"its gradients overflow at a loss scale above {power(fit.highest)}"
        return Finding(*site, "backward", "overflow", detail)
    detail = f"its gradients underflow at a loss scale below {power(fit.lowest)}"
    if lost:
        others = f" and {len(lost) - 1} more" if len(lost) > 1 else ""
        detail += f", and that of {lost[-1]}{others} is lost"
    return Finding(*site, "backward", "underflow", detail)


def first_broken(
    calls: Iterable[Call], phases: tuple[str, ...] = ("forward", "backward")
) -> tuple[Call, str] | None:
    """The call and the phase in which a NaN or an infinity first comes up."""
    calls = list(calls)
    for call in calls if "forward" in phases else ():
        if any(value.summary and value.summary.broken for value in call.outputs):
            return call, "forward"
    if "backward" not in phases:
        return None
    # A tensor's gradient is a sum over its readers, and those that only add cannot be the source.
    values = dict.fromkeys(value for call in calls for value in call.values)
    last = next(filter(_has_broken_gradient, reversed(values)), None)
    readers = [call for call in reversed(calls) if last in call.inputs]
    readers = readers or [call for call in calls if last in call.outputs]
    ranked = sorted(readers, key=lambda c: c.site.op in {"aten::add", "aten::sub", "aten::cat"})
    return (ranked[0], "backward") if ranked else None


def _has_broken_gradient(value: Value) -> bool:
    return bool(value.gradient and value.gradient.broken + value.gradient.minus_infinities)


def before_a_breakdown(runner: Runner, run: Run, reach: int) -> Iterator[Finding]:
    """What runs shortly before the first NaN, and the same in each other layer, which it hides."""
    suspicious = {
        key: call
        for key, call in run.record.calls.items()
        if not any(a.broken and b.broken for a, b in _summaries(runner, key, run))
    }
    found = first_broken(suspicious.values())
    if found is None:
        return
    call, phase = found
    keys = list(suspicious)
    keys = keys[: list(suspicious.values()).index(call) + 1]
    outcome = f"gives {'a value' if phase == 'forward' else 'a gradient'} that is not finite"
    if phase == "forward" and _holds_minus_infinity(call.inputs):
        for key in reversed(keys):
            made = any(
                a.minus_infinities > b.minus_infinities for a, b in _summaries(runner, key, run)
            )
            if made and not _holds_minus_infinity(suspicious[key].inputs):
                keys, outcome = [key], f"gives -inf, of which {call.site} makes NaN"
                break
    near = list(_leading_to(runner, run, keys[-1], reach, outcome))
    yield from near
    by_role = {_role(finding._site): finding for finding in near}
    for site in runner.calls:
        if site in run.narrow and (like := by_role.get(_role(site))):
            detail = f"it is like {like._site}"
            yield dataclasses.replace(like, module=site.module, op=site.op, detail=detail)


def _holds_minus_infinity(values: list[Value]) -> bool:
    return any(value.summary and value.summary.minus_infinities for value in values)


def _role(site: Site) -> tuple[str, str]:
    return re.sub(r"\d+", "", site.module), site.op


def before_a_jump(runner: Runner, run: Run, reach: int) -> Iterator[Finding]:
    """What runs shortly before the ops that magnify their inputs' error the most."""
    tolerances = {"forward": runner.tolerance, "backward": runner.gradient_tolerance}
    jumps = [
        growth
        for growth in growths(runner, run)
        if growth.after > max(8 * growth.before, tolerances[growth.phase])
        and not (growth.phase == "backward" and growth.key[0].op in KINKS)
    ]
    # An error in forward causes more in backward.
    jumps = [growth for growth in jumps if growth.phase == "forward"] or jumps
    most = max((growth.size for growth in jumps), default=0)
    for key, phase, _, after, size in jumps:
        if size > most / 10:
            result = "a result" if phase == "forward" else "a gradient"
            yield from _leading_to(runner, run, key, reach, f"gives {result} that is {off(after)}")


def off(error: float) -> str:
    return f"off by {percent(error)}" if math.isfinite(error) else "not finite"


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


def _leading_to(
    runner: Runner, run: Run, end: tuple[Site, int], reach: int, outcome: str
) -> Iterator[Finding]:
    """The last `reach` calls in 16 bits up to `end`, the nearest first."""
    keys = list(run.record.calls)
    earlier = [key for key in keys[: keys.index(end) + 1] if key[0] in run.narrow]
    found: list[Finding] = []
    for key in reversed([key for key in earlier if key in runner.reference.calls][-reach:]):
        pairs = list(_summaries(runner, key, run))
        kind, cause = "rounding", "it is rounded, and "
        vanishing = math.log2(runner.format.smallest_normal * runner.format.eps)
        tiny = sum(sum(b.exponents[: max(int(vanishing) - b.lowest_exponent, 0)]) for _, b in pairs)
        if len(found) < 2 and (zeros := min(sum(a.zeros - b.zeros for a, b in pairs), tiny)) > 0:
            kind, cause = "underflow", f"{zeros:,} of its values become 0, and "
        if any(a.minus_infinities > b.minus_infinities for a, b in pairs):
            kind, cause = "overflow", "" if key == end else "it gives -inf, and "
        detail = f"{cause}{'it' if key == end else f'then {end[0]}'} {outcome}"
        found.append(Finding(*key[0], "forward", kind, detail))
    yield from sorted(found, key=lambda finding: finding.kind != "underflow")


def _summaries(
    runner: Runner, key: tuple[Site, int], run: Run
) -> Iterator[tuple[native.Summary, native.Summary]]:
    """Of a call's results, each with that of fp32."""
    twin = runner.reference.calls.get(key)
    for ours, theirs in _matched(run.record.calls[key].outputs, twin.outputs if twin else []):
        if ours.summary and theirs.summary:
            yield ours.summary, theirs.summary


def _matched(ours: list[Value], theirs: list[Value]) -> list[tuple[Value, Value]]:
    return [(a, b) for a, b in zip(ours, theirs, strict=False) if a.shape == b.shape]


def growths(runner: Runner, run: Run) -> list[Growth]:
    """For each call and phase of a detailed run in which the error grows."""
    values = {value for call in runner.reference.calls.values() for value in call.values}
    usual = statistics.median([value.influence for value in values if value.influence] or [1])
    found = []
    for key, call in run.record.calls.items():
        twin = runner.reference.calls.get(key)
        if twin is None or call.site.is_weight or call.site.module == OUTSIDE:
            continue
        inputs, outputs = _matched(call.inputs, twin.inputs), _matched(call.outputs, twin.outputs)
        # After `x.float()` a gradient is one addend of that of `x`, but in fp32 it is the sum.
        alike = [(a, b) for a, b in inputs if a.readers == b.readers]
        for phase, given, made in (("forward", inputs, outputs), ("backward", outputs, alike)):
            before = max((_error(*pair, phase, run.scale) for pair in given), default=0)
            for ours, theirs in made:
                # What is zero but for rounding has a large relative error, and no effect.
                weight = min(theirs.influence / usual, 1) if theirs.gradient else 1
                after = _error(ours, theirs, phase, run.scale) * weight
                if before < after < math.inf:
                    found.append(Growth(key, phase, before, after, after**2 - before**2))
    return found


def _error(ours: Value, theirs: Value, phase: str, scale: float) -> float:
    if phase == "forward":
        a, b, scale = ours.summary, theirs.summary, 1
    else:
        a, b = ours.gradient, theirs.gradient
    return a.error_from(b, scale) if a and b else 0


def before_the_growth(runner: Runner, run: Run) -> set[Site]:
    """The sites in 16 bits up to the last call at which the error grows by much, in either phase.

    Backward magnifies what forward has rounded, so the cause of both lies earlier.
    """
    found = growths(runner, run)
    most = max((growth.size for growth in found), default=0)
    steep = {growth.key for growth in found if growth.size > most / 10}
    keys = list(run.record.calls)
    end = max((place for place, key in enumerate(keys) if key in steep), default=-1)
    return run.narrow & {site for site, _ in keys[: end + 1]}


def most_sensitive(runner: Runner, run: Run, sites: set[Site]) -> Iterator[Finding]:
    """Those whose rounding moves the loss the most for their work, until the rest should do."""
    scores = {
        site: sum(v.sensitivity if runner.has_gradients else 1 for c in calls for v in c.values)
        for site, calls in runner.calls.items()
        if site in sites
    }
    total = sum(scores.values()) or 1
    excess = max(max(run.errors[:2]) / runner.tolerance, run.errors[2] / runner.gradient_tolerance)
    left, allowed = total, total / 2 / min(max(excess, 1), 10) ** 2
    overhead = sum(runner.work.values()) / 100 / len(runner.work) + 1
    for site in sorted(scores, key=lambda site: -scores[site] / (runner.work[site] + overhead)):
        if left <= allowed:
            return
        left -= scores[site]
        detail = f"rounding here is an estimated {percent(scores[site] / total)} of the error"
        yield Finding(*site, "forward", "rounding", detail)
