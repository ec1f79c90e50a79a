"""Trains a small byte-level GPT in fp32, under torch.autocast and under mezzo, side by side."""

import argparse
import functools
import os
import sys
from pathlib import Path

try:
    import torch
    from matplotlib.backend_bases import FigureCanvasBase

    from mezzo.demo._gpt import read_text
    from mezzo.demo._report import save_plot, table
    from mezzo.demo._training import Recipe
    from mezzo.demo._turns import train_in_turns
except ModuleNotFoundError as error:
    sys.exit(f"error: the demo needs {error.name}: pip install torch matplotlib tqdm")


def _parse_arguments() -> tuple[argparse.Namespace, bytes]:
    parser = argparse.ArgumentParser(prog="python -m mezzo.demo", description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's own reference")
    parser.add_argument("--steps", type=int, default=300, help="default: %(default)s")
    parser.add_argument(
        "--plot", type=Path, default="mezzo-demo.png", metavar="FILE", help="default: %(default)s"
    )
    arguments = parser.parse_args()
    plot = arguments.plot
    if arguments.steps < 1:
        parser.error("--steps must be 1 or more")
    if plot.is_dir() or not os.access(plot.parent, os.W_OK):
        parser.error(f"cannot write {plot}; give --plot a file in a folder that you can write to")
    if plot.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        parser.error(f"cannot draw {plot}; give --plot a name that ends in .png, .svg or .pdf")
    try:
        return arguments, read_text(arguments.text)
    except OSError as error:
        parser.error(f"cannot read {arguments.text}: {error.strerror}; give --text a text file")
    except ValueError as error:
        parser.error(str(error))


def main() -> None:
    arguments, text = _parse_arguments()
    steps = arguments.steps
    print(
        f"Training on {len(text):,} bytes of text with {torch.get_num_threads()} threads.",
        flush=True,
    )
    autocast = functools.partial(torch.autocast, "cpu", torch.bfloat16)
    recipes = [
        Recipe("fp32"),
        Recipe("torch.autocast bf16", region=autocast),
        Recipe("mezzo O2 bf16", opt_level="O2"),
    ]
    results = train_in_turns(recipes, text, steps)
    print(f"\n{table(results, steps)}")
    save_plot(results, arguments.plot)
    print(f"The loss curves are in {arguments.plot}.")


if __name__ == "__main__":
    main()
