"""The demo model's final loss on held-out text under each recipe, against fp32's."""

import argparse
import contextlib
import statistics
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from benchmarks.common import machine
from mezzo.demo._gpt import read_text
from mezzo.demo._training import Recipe, Run

aten = torch.ops.aten


class FastProducts(TorchDispatchMode):
    """Makes plain bf16 bearable on a CPU without it. Its own products sum in fp32 too."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func not in {aten.mm.default, aten.addmm.default}:
            return func(*args, **kwargs or {})
        return func(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs).bfloat16()


PLAIN_BF16 = Recipe("model.bfloat16()", weights=torch.bfloat16)
RECIPES = [
    Recipe("fp32"),
    Recipe("O1 bf16", "O1", "bf16"),
    Recipe("O1 fp16", "O1", "fp16"),
    Recipe("O2 bf16", "O2", "bf16"),
    Recipe("O2 bf16 int8", "O2", "bf16", state_dtype="int8"),
    Recipe("O2 fp16", "O2", "fp16"),
    Recipe("O3 bf16", "O3", "bf16"),
    PLAIN_BF16,
]


def final_loss(recipe, text, steps, seed):
    needs_help = recipe is PLAIN_BF16 and not machine.is_native()
    with FastProducts() if needs_help else contextlib.nullcontext():
        run = Run(recipe, text, steps, seed)
        run.advance(steps)
        return run.result().held_out_loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    names = [recipe.name for recipe in RECIPES]
    parser.add_argument(
        "--recipes", nargs="+", choices=names[1:], default=names, help="beside fp32"
    )
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "PyTorch has no fast")
    text, seeds = read_text(None), range(arguments.seeds)
    chosen = [recipe for recipe in RECIPES if recipe.name in {"fp32", *arguments.recipes}]
    losses = {r.name: [final_loss(r, text, arguments.steps, s) for s in seeds] for r in chosen}
    print(machine.describe())
    print(f"{'':<18}{''.join(f'seed {s}'.rjust(9) for s in seeds)}{'mean gap':>10}{'worst':>9}")
    for name, values in losses.items():
        gaps = [ours / fp32 - 1 for ours, fp32 in zip(values, losses["fp32"], strict=True)]
        print(
            f"{name:<18}{''.join(f'{value:9.4f}' for value in values)}"
            f"{statistics.fmean(gaps):+10.2%}{max(gaps, key=abs):+9.2%}"
        )


if __name__ == "__main__":
    main()
