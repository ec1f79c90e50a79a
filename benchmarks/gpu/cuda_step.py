"""Runs cuda_step.cc, built as a library, with PyTorch's fastest way to do the same as its peer."""

import argparse
import ctypes
import sys

import torch

TENSORS, SIZE = 128, 1 << 20


def peer_step():
    weights = [torch.randn(SIZE, device="cuda", requires_grad=True) for _ in range(TENSORS)]
    optimizer = torch.optim.AdamW(weights, fused=True)
    copies = [weight.detach().bfloat16() for weight in weights]
    for weight in weights:
        weight.grad = torch.randn_like(weight)

    @torch.no_grad()
    def step():
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        torch._foreach_copy_(copies, weights)

    step()  # An exception could not pass through the library.
    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library")
    run = ctypes.CDLL(parser.parse_args().library).run_benchmark
    peer = ctypes.CFUNCTYPE(None)(peer_step())
    sys.exit(run(ctypes.c_size_t(TENSORS), ctypes.c_size_t(SIZE), peer))


if __name__ == "__main__":
    main()
