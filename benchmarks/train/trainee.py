"""One model under one recipe: whole steps with clipping and AdamW, timed and weighed."""

import dataclasses
import time

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import mezzo
from benchmarks.train.models import ALL_MODELS
from mezzo.demo._training import peak_memory, reset_peak_memory

# What the profiler calls the kernels that multiply matrices, in PyTorch and in mezzo.
PRODUCTS = ("mm", "convolution", "attention", "rnn")


@dataclasses.dataclass(frozen=True)
class Recipe:
    dtype: str = "fp32"
    opt_level: str | None = None  # Without one, a 16-bit type means torch.autocast.
    tuned: bool = False
    compiled: bool = False
    channels_last: bool = False
    state_dtype: str | None = None


RECIPES = {
    "fp32": Recipe(),
    "tuned fp32": Recipe(tuned=True),
    "compiled fp32": Recipe(tuned=True, compiled=True),
    "autocast": Recipe("bf16"),
    "tuned autocast": Recipe("bf16", tuned=True),
    "NHWC autocast": Recipe("bf16", tuned=True, channels_last=True),
    "compiled autocast": Recipe("bf16", tuned=True, compiled=True),
    "O1 bf16": Recipe("bf16", "O1"),
    "O2 bf16": Recipe("bf16", "O2"),
    "O2 bf16 int8": Recipe("bf16", "O2", state_dtype="int8"),
    "O3 bf16": Recipe("bf16", "O3"),
    "O2 fp16": Recipe("fp16", "O2"),
}


def make_step(model, recipe):
    """A function from a batch to whether the optimizer took the step."""
    return (_mezzo_step if recipe.opt_level else _peer_step)(model, recipe)


def _peer_step(model, recipe):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    forward = torch.compile(model, dynamic=False) if recipe.compiled else model

    def step(batch):
        with torch.autocast("cpu", torch.bfloat16, enabled=recipe.dtype == "bf16"):
            loss = forward(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return True

    return step


def _mezzo_step(model, recipe):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    mezzo.initialize(
        model,
        optimizer,
        opt_level=recipe.opt_level,
        dtype=recipe.dtype,
        max_grad_norm=1.0,
        state_dtype=recipe.state_dtype,
    )

    def step(batch):
        loss = model(**batch).loss
        with mezzo.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        optimizer.zero_grad()
        return not mezzo.stats(optimizer).skipped

    return step


def count_operations(model_name, scale):
    """In a step's products, of which backward has twice as many as forward."""
    model, make_batch = ALL_MODELS[model_name]()
    counter = FlopCounterMode(display=False)
    # The counter knows neither the CPU's flash attention nor oneDNN's LSTM.
    with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False), counter:
        model(**make_batch(scale))
    return 3 * counter.get_total_flops()


def has_images(model_name):
    with torch.device("meta"):
        return "pixel_values" in ALL_MODELS[model_name]()[1](1)


class Trainee:
    def __init__(self, model_name, recipe):
        # The imports that a model, an optimizer and the profiler set off are not the recipe's.
        torch.optim.AdamW(torch.nn.Linear(1, 1).parameters()).step()
        with torch.device("meta"), torch.profiler.profile():
            ALL_MODELS[model_name]()
        self._baseline = reset_peak_memory()
        torch.manual_seed(0)
        model, self._make_batch = ALL_MODELS[model_name]()
        if recipe.channels_last:
            model.to(memory_format=torch.channels_last)
        self._step = make_step(model, recipe)

    def seconds(self, scale):
        batch = self._make_batch(scale)
        taken = False
        while not taken:  # A skipped step does less work, and must not count.
            start = time.perf_counter()
            taken = self._step(batch)
        return time.perf_counter() - start

    def product_share(self, scale):
        batch = self._make_batch(scale)
        with torch.profiler.profile() as profile:
            start = time.perf_counter()
            self._step(batch)
            seconds = time.perf_counter() - start
        microseconds = sum(
            event.self_cpu_time_total
            for event in profile.key_averages()
            if event.key.startswith(("aten::", "mezzo::", "mkldnn::"))
            and any(word in event.key for word in PRODUCTS)
        )
        return microseconds / 1e6 / seconds

    def peak_memory(self):
        return peak_memory() - self._baseline
