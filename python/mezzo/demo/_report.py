"""What the demo shows: notes, a table and a plot."""

import statistics
import sys
import warnings
from pathlib import Path

from matplotlib.figure import Figure

from mezzo.demo._training import Result

_SMOOTHING = 10  # Steps.


def show_warnings_as_notes() -> None:
    warnings.showwarning = lambda message, *_, **__: print(f"Note: {message}.", file=sys.stderr)


def table(results: list[Result], steps: int) -> str:
    lines = [f"{'':<22}{'time per step':>15}{'peak memory':>14}{'final loss':>13}"]
    notes = [
        "Peak memory is what the first steps add to the process. The loss is on held-out text."
    ]
    for result in results:
        loss = "cut short" if result.held_out_loss is None else f"{result.held_out_loss:.4f}"
        lines.append(
            f"{result.name:<22}{result.seconds_per_step * 1e3:>12.1f} ms"
            f"{result.peak_bytes / 2**20:>10.0f} MiB{loss:>13}"
        )
        if result.held_out_loss is None:
            notes.append(
                f"{result.name} was cut short after {len(result.losses)} of {steps} steps: on this "
                f"CPU it is {result.seconds_per_step / results[0].seconds_per_step:.0f} times "
                f"slower than {results[0].name}."
            )
    return "\n".join([*lines, "", *notes])


def save_plot(results: list[Result], path: Path) -> None:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    # The curves should lie on top of each other, so each is thinner than the one before.
    for result, width, colour in zip(results, (6, 3, 1.4), ("0.75", "C1", "C0"), strict=True):
        ends = range(1, len(result.losses) + 1)
        smooth = [statistics.fmean(result.losses[max(0, end - _SMOOTHING) : end]) for end in ends]
        label = result.name + (" (cut short)" if result.held_out_loss is None else "")
        axes.plot(ends, smooth, label=label, linewidth=width, color=colour)
    axes.set(title="A byte-level GPT", xlabel="step")
    axes.set_ylabel(f"training loss, mean of the last {_SMOOTHING} steps")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=130)
