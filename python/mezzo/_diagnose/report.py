"""What `diagnose` returns: as values, as a short table, and as a page."""

import collections
import dataclasses
import math
import os
from collections.abc import Callable, Iterator

from mezzo import _core
from mezzo._config.policy import Policy
from mezzo._diagnose import updates
from mezzo._diagnose.record import Site, Value
from mezzo._diagnose.runs import Run, Runner
from mezzo._diagnose.search import Outcome
from mezzo._diagnose.symptoms import Finding, growths, off, percent, power
from mezzo._extension import NARROW, native

_MOST_ROWS = 8
_MOST_SOURCES = 3


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Diagnosis:
    """`error`, `loss_scales` and `low_arithmetic` are as they will be under `policy`."""

    findings: list[Finding]  # The first cause comes first.
    policy: Policy
    passed: bool  # Whether a run has confirmed that `policy` meets the tolerance.
    error: float  # The worst among the loss, the outputs and the gradients.
    loss_scales: tuple[float, float] | None  # The lowest and the highest that fit all gradients.
    low_arithmetic: float  # The share of the products' multiplications that have 16 bits.
    _text: str
    _page: _core.DiagnosisPage

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes one self-contained page, with each tensor's histogram, atomically."""
        self._page.save(os.fspath(path))

    def __repr__(self) -> str:
        return self._text


@dataclasses.dataclass
class _Story:
    tone: _core.Tone
    verdict: str
    notes: list[str]
    findings: list[Finding]
    changed: Policy | None = None
    sources: list[tuple[Site, str, float]] = dataclasses.field(default_factory=list)


def report_of_fp32_failure(runner: Runner, given: Policy, failure: Finding) -> Diagnosis:
    subject = "gradients are" if math.isfinite(runner.loss.item()) else "loss is"
    verdict = f"The {subject} NaN or infinite in fp32 too, so no policy can cure this."
    story = _Story(_core.Tone.bad, verdict, [], [failure])
    page = _page(runner, story, None)
    return Diagnosis([failure], given, False, math.inf, None, 0, _text(runner, story), page)


def report_of(runner: Runner, given: Policy, outcome: Outcome) -> Diagnosis:
    last, changed = outcome.last, outcome.policy != given
    tone, verdict = _core.Tone.good, "Nothing is wrong."
    if not last.passed:
        tone, verdict = _core.Tone.bad, "No policy was found that meets the tolerance."
    elif changed:
        tone, verdict = _core.Tone.caution, "The policy in this report cures these faults."
    elif outcome.findings:
        tone, verdict = _core.Tone.caution, "The policy needs no change, but mind the loss scale."
    story = _Story(tone, verdict, [], outcome.findings, outcome.policy if changed else None)
    story.sources = _sources(runner, outcome.telling)
    story.notes = list(_notes(runner, outcome, story))
    scales = runner.scales_in(last)
    return Diagnosis(
        outcome.findings,
        outcome.policy,
        last.passed,
        max(last.errors),
        (scales.lowest, scales.highest) if scales.lowest <= scales.highest else None,
        _low_arithmetic(runner, last),
        _text(runner, story),
        _page(runner, story, outcome.first),
    )


def _low_arithmetic(runner: Runner, run: Run) -> float:
    work = {
        site: each for site, each in runner.work.items() if site.module in runner.original.owners
    }
    return sum(work[site] for site in run.narrow if site in work) / (sum(work.values()) or 1)


def _sources(runner: Runner, run: Run) -> list[tuple[Site, str, float]]:
    sizes: dict[tuple[Site, str], float] = collections.defaultdict(float)
    for growth in growths(runner, run):
        sizes[growth.key[0], growth.phase] += growth.size
    total = sum(sizes.values())
    shares = [(site, phase, size / total) for (site, phase), size in sizes.items()]
    return sorted((each for each in shares if each[2] >= 0.001), key=lambda each: -each[2])


def _notes(runner: Runner, outcome: Outcome, story: _Story) -> Iterator[str]:
    last = outcome.last
    if not outcome.first.passed and last is not outcome.first:
        yield f"Before: {_errors(runner, outcome.first)}."
    yield f"{'After' if story.changed else 'Error'}: {_errors(runner, last)}."
    kinks = runner.gradient_tolerance != runner.tolerance
    room = f", and {percent(runner.gradient_tolerance)} for gradients, which pass through kinks"
    yield f"Tolerance: {percent(runner.tolerance)}{room if kinks else ''}."
    if not last.passed:
        yield (
            "The runs differ with every op in fp32 too. Look for a cast in the model's own code, "
            "and for a batch or a generator that changes between calls of loss_fn."
        )
    if any(runner.work.values()):
        yield f"Products in 16 bits: {percent(_low_arithmetic(runner, last))} of their work."
    if runner.has_gradients and runner.dtype.has_narrow_range:
        before, after = _scales(runner, outcome.first), _scales(runner, last)
        yield f"Loss scales that fit: {before}{f' before, {after} after' * (before != after)}."
    yield from _note_on_updates(runner, last)
    if named := [f"{s} ({p}, {percent(share)})" for s, p, share in story.sources[:_MOST_SOURCES]]:
        yield f"Largest sources of error: {'; '.join(named)}."


def _errors(runner: Runner, run: Run) -> str:
    parts = [f"loss {off(run.errors.loss)}"]
    if run.errors.outputs:
        parts.append(f"outputs {off(run.errors.outputs)}")
    if runner.has_gradients:
        scale = f" at a loss scale of {power(run.scale)}" if run.scale != 1 else ""
        parts.append(f"gradients {off(run.errors.gradients)}{scale}")
    if run.lost and math.isfinite(run.errors.gradients):
        parts.append(f"{len(run.lost)} of them lost")
    return ", ".join(parts)


def _scales(runner: Runner, run: Run) -> str:
    lowest, highest = runner.scales_in(run)
    if math.isinf(highest):
        return "any"
    return f"{power(lowest)} to {power(highest)}" if lowest <= highest else "none"


def _note_on_updates(runner: Runner, run: Run) -> Iterator[str]:
    found = updates.updates(runner, run.narrow - run.drowned)
    lost = {update: update.lost(runner.format.eps / 2) for update in found}
    if not any(lost.values()):
        return
    worst = max(found, key=lambda update: lost[update] / update.weight.size)
    share = sum(lost.values()) / sum(update.weight.size for update in found)
    step = "the optimizer's step" if runner.original.optimizers else f"a step of {worst.step:g}"
    remedy = "O3 keeps it on average" if runner.original.level == "O3" else "the masters keep it"
    yield (
        f"Updates: {step} is too small for {percent(share)} of the {runner.dtype.name} weights, "
        f"above all in {worst.site}; {remedy}."
    )


def _row(finding: Finding) -> tuple[str, str, str, str, str]:
    op = finding.op.removeprefix("aten::")
    return finding.module or "<model>", op, finding.phase, finding.kind, finding.detail


def _setting(runner: Runner) -> str:
    return f"{runner.dtype.name} at {runner.original.level}"


def _text(runner: Runner, story: _Story) -> str:
    lines = [f"{type(runner.original.model).__name__} in {_setting(runner)}. {story.verdict}"]
    rows = [("module", "op", "phase", "kind", "detail"), *map(_row, story.findings[:_MOST_ROWS])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    if story.findings:
        lines += [f"  {'  '.join(map(str.ljust, row, widths))}".rstrip() for row in rows]
    if len(story.findings) > _MOST_ROWS:
        lines.append(f"  and {len(story.findings) - _MOST_ROWS} more in .findings")
    return "\n".join(lines + story.notes)


def _page(runner: Runner, story: _Story, run: Run | None) -> _core.DiagnosisPage:
    scale = run.scale if run else 1
    return _core.DiagnosisPage(
        type(runner.original.model).__name__,
        f"In {_setting(runner)}, against fp32",
        runner.dtype,
        story.tone,
        story.verdict,
        story.notes,
        [_row(finding) for finding in story.findings],
        story.changed._native.toml if story.changed else "",
        [
            _core.ErrorSource(site.module or "<model>", site.op, phase, share)
            for site, phase, share in story.sources
        ],
        list(_histograms(runner, run, lambda value: value.summary, 1)),
        list(_histograms(runner, run, lambda value: value.gradient, scale)),
    )


def _histograms(
    runner: Runner, run: Run | None, pick: Callable[[Value], native.Summary | None], scale: float
) -> Iterator[_core.TensorHistogram]:
    """Of each weight and each op's result, those that are nearest to a limit first."""
    rows = []
    for key, call in runner.reference.calls.items():
        twin = run.record.calls.get(key) if run else None
        is_narrow = twin is not None and twin.outputs[0].dtype in NARROW
        rows += [(key[0], is_narrow, s) for s in map(pick, call.outputs) if s and s.largest]
    middle = math.sqrt(runner.format.max * runner.format.smallest_normal)
    rows.sort(key=lambda row: (not row[1], -abs(math.log(row[2].largest * scale / middle))))
    lowest = native.Summary.lowest_exponent + round(math.log2(scale))
    for site, is_narrow, summary in rows:
        dtype = runner.dtype if is_narrow else _core.Dtype.fp32
        yield _core.TensorHistogram(
            site.module or "<model>",
            site.op,
            dtype,
            summary.largest * scale,
            lowest,
            summary.exponents,
        )
