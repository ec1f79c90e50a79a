"""The O2 bf16 AdamW step with clipping, against PyTorch's fastest way to do the same.

With 8-bit moments it is also compared with the 8-bit AdamW of bitsandbytes and of torchao.
"""

import argparse
import importlib
import statistics
import time

import torch
from torch import nn

import mezzo
from benchmarks.common import machine

# The scan reads the gradient (2). The update reads it again (2), and reads and writes the weight,
# its remainder (2 x 4) and two moments (2 x 8).
BYTES_PER_PARAMETER = 28
EIGHT_BIT_PEERS = ("bitsandbytes", "torchao")


def make_model(layers):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(layers)))


def mezzo_step(model, state_dtype=None):
    optimizer = torch.optim.AdamW(model.parameters())
    mezzo.initialize(model, optimizer, max_grad_norm=1.0, state_dtype=state_dtype)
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


def eight_bit_step(model, package):
    """The update alone, of fp32 weights: it neither clips nor casts, which favours the peer."""
    optimizer = importlib.import_module(f"{package}.optim").AdamW8bit(model.parameters())
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    return optimizer.step


def take_turns(runs, rounds):
    times = {name: [] for name in runs}
    for _ in range(rounds + 3):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    return {name: seconds[3:] for name, seconds in times.items()}


def print_speed(times, ours, peer):
    ratios = statistics.quantiles([p / m for p, m in zip(times[peer], times[ours], strict=True)])
    print(f"{ours} against {peer}: {ratios[1]:.2f}x (quartiles {ratios[0]:.2f} to {ratios[2]:.2f})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32, help="of 1.05M parameters each")
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--peers", nargs="*", choices=EIGHT_BIT_PEERS, default=EIGHT_BIT_PEERS)
    arguments = parser.parse_args()
    layers = arguments.layers
    count = sum(weight.numel() for weight in make_model(layers).parameters())
    # As many bytes as the step touches, each read and written in place as the step does.
    block = torch.ones(count * 14 // 4)
    runs = {
        "mezzo": mezzo_step(make_model(layers)),
        "mezzo int8": mezzo_step(make_model(layers), "int8"),
        "PyTorch": peer_step(make_model(layers)),
        **{peer: eight_bit_step(make_model(layers), peer) for peer in arguments.peers},
        "in-place add": lambda: block.add_(1),
    }
    times = take_turns(runs, arguments.rounds)
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    print(machine.describe())
    print(f"{count / 1e6:.1f}M parameters, medians of {arguments.rounds} interleaved rounds")
    for name, seconds in medians.items():
        print(f"{name:<14}{seconds * 1e3:8.1f} ms")
    print_speed(times, "mezzo", "PyTorch")
    for peer in ("mezzo", *arguments.peers):
        print_speed(times, "mezzo int8", peer)
    bandwidth = 2 * block.nbytes / medians["in-place add"]
    achieved = BYTES_PER_PARAMETER * count / medians["mezzo"]
    print(
        f"With fp32 moments {achieved / 1e9:.1f} GB/s, {achieved / bandwidth:.0%} of the "
        f"{bandwidth / 1e9:.1f} GB/s of an in-place add over as many bytes"
    )


if __name__ == "__main__":
    main()
