"""The O2 bf16 AdamW step with clipping, against PyTorch's fastest way to do the same."""

import argparse
import statistics
import time

import torch
from torch import nn

import mezzo
from benchmarks.common import machine

# The scan reads the gradient (2). The update reads it again (2), and reads and writes the weight,
# its remainder (2 x 4) and two moments (2 x 8).
BYTES_PER_PARAMETER = 28


def make_model(layers):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(layers)))


def mezzo_step(model):
    optimizer = torch.optim.AdamW(model.parameters())
    mezzo.initialize(model, optimizer, opt_level="O2", dtype="bf16", max_grad_norm=1.0)
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    return lambda: (model, optimizer.step())


def peer_step(model):
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(weights, fused=True)
    copies = [weight.detach().bfloat16() for weight in weights]
    for weight in weights:
        weight.grad = torch.randn_like(weight)

    @torch.no_grad()
    def step():
        nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        torch._foreach_copy_(copies, weights)  # Into memory that exists: the cheapest cast.

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32, help="of 1.05M parameters each")
    parser.add_argument("--rounds", type=int, default=60)
    arguments = parser.parse_args()
    model = make_model(arguments.layers)
    count = sum(weight.numel() for weight in model.parameters())
    # As many bytes as the step touches, each read and written in place as the step does.
    block = torch.ones(count * 14 // 4)
    runs = {
        "mezzo": mezzo_step(model),
        "peer": peer_step(make_model(arguments.layers)),
        "stream": lambda: block.add_(1),
    }
    times = {name: [] for name in runs}
    for _ in range(arguments.rounds + 3):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    ours, peer, stream = (times[name][3:] for name in runs)
    ratios = statistics.quantiles([p / m for p, m in zip(peer, ours, strict=True)])
    bandwidth = 2 * block.nbytes / statistics.median(stream)
    achieved = BYTES_PER_PARAMETER * count / statistics.median(ours)
    print(machine.describe())
    print(f"{count / 1e6:.1f}M parameters, medians of {arguments.rounds} interleaved rounds")
    print(f"clip_grad_norm_ + AdamW(fused=True) + cast  {statistics.median(peer) * 1e3:6.1f} ms")
    print(f"mezzo O2 bf16                               {statistics.median(ours) * 1e3:6.1f} ms")
    print(f"speed-up {ratios[1]:.2f}x (quartiles {ratios[0]:.2f} to {ratios[2]:.2f})")
    print(
        f"{achieved / 1e9:.1f} GB/s, {achieved / bandwidth:.0%} of the {bandwidth / 1e9:.1f} GB/s "
        f"of an in-place add over as many bytes"
    )


if __name__ == "__main__":
    main()
