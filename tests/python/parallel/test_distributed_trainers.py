"""Each trainer on two ranks, against one process of plain PyTorch. Also the ranks' script."""

import contextlib
import dataclasses
import functools
import gc
import os
import sys
from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch._dynamo.backends import registry

import mezzo
import ranks
import sharded_cases
import trainers_on_ranks as loops
from toys import assert_identical, mlp, relative_error
from toys_on_ranks import masters
from trainers_on_ranks import ADAM, BF16, FP16, LOOPS

ROWS = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))
STEPS, LIMIT = 4, 0.5
OPTIONS = {"dtype": "fp16", "loss_scale": mezzo.LossScale(init_scale=1024)}
SGD = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)


class Net(nn.Module):
    """Starts from its rank's seed. Rank 1 overflows in the second step."""

    def __init__(self):
        super().__init__()
        self.body, self.calls = mlp(distributed.get_rank()), 0

    def forward(self, x):
        self.calls += 1
        factor = torch.inf if (self.calls, distributed.get_rank()) == (2, 1) else 1
        return {"loss": (self.body(x) - x[:, :4].sin()).square().mean() * factor}


def own_rows():
    return ROWS.chunk(2)[distributed.get_rank()]


def require_right(model, optimizer, saved):
    plain = mlp()
    plain_optimizer = SGD(plain.parameters())
    for _ in range(STEPS - 1):
        (plain(ROWS) - ROWS[:, :4].sin()).square().mean().backward()
        nn.utils.clip_grad_norm_(plain.parameters(), LIMIT)
        plain_optimizer.step()
        plain_optimizer.zero_grad()
    exact = mezzo.fp32_state_dict(model.body)
    ranks.require_same_everywhere(exact)
    assert model.body[0].weight.dtype == torch.float16
    assert (mezzo.stats(optimizer).skipped_steps, mezzo.stats(optimizer).loss_scale) == (1, 512)
    assert all(relative_error(exact[k], v) < 0.01 for k, v in plain.state_dict().items())
    assert_identical({key.split("body.")[1]: value for key, value in saved.items()}, exact)


def accelerate():
    from accelerate import Accelerator

    accelerator, model = mezzo.hf.enable(Accelerator(cpu=True), **OPTIONS), Net()
    wrapper, optimizer = accelerator.prepare(model, SGD(model.parameters()))
    for _ in range(STEPS):
        accelerator.backward(wrapper(own_rows())["loss"])
        accelerator.clip_grad_norm_(wrapper.parameters(), LIMIT)
        optimizer.step()
        optimizer.zero_grad()
    require_right(model, optimizer, accelerator.get_state_dict(wrapper))


def trainer():
    import safetensors.torch
    import transformers

    folder, model = ranks.folder() / "trainer", Net()
    args = transformers.TrainingArguments(
        str(folder),
        use_cpu=True,
        report_to="none",
        max_steps=STEPS,
        per_device_train_batch_size=4,
        max_grad_norm=LIMIT,
        lr_scheduler_type="constant",
    )
    data, optimizers = [{"x": row} for row in ROWS], (SGD(model.parameters()), None)
    loop = transformers.Trainer(model, args, train_dataset=data, optimizers=optimizers)
    mezzo.hf.enable(loop, **OPTIONS).train()
    distributed.barrier()
    saved = safetensors.torch.load_file(folder / f"checkpoint-{STEPS}" / "model.safetensors")
    require_right(model, loop.optimizer, saved)


def fabric():
    from lightning import Fabric

    plugin, model = mezzo.lightning.Precision(**OPTIONS), Net()
    loop = Fabric(accelerator="cpu", devices=2, plugins=plugin)
    loop.launch()
    wrapper, optimizer = loop.setup(model, SGD(model.parameters()))
    for _ in range(STEPS):
        loop.backward(wrapper(own_rows())["loss"])
        loop.clip_gradients(wrapper, optimizer, max_norm=LIMIT)
        optimizer.step()
        optimizer.zero_grad()
    loop.save(path := ranks.folder() / "fabric.pt", {"model": wrapper})
    require_right(model, optimizer, torch.load(path)["model"])


def lightning():
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def training_step(self, rows):
            return self.net(rows)["loss"]

        def configure_optimizers(self):
            return SGD(self.parameters())

    module = Module()
    module.net = Net()
    loop = Trainer(
        accelerator="cpu",
        devices=2,
        plugins=mezzo.lightning.Precision(**OPTIONS),
        max_epochs=STEPS,
        gradient_clip_val=LIMIT,
        barebones=True,
    )
    loop.fit(module, torch.utils.data.DataLoader(ROWS, 4))
    loop.save_checkpoint(path := ranks.folder() / "lightning.pt", weights_only=True)
    require_right(module.net, loop.optimizers[0], torch.load(path)["state_dict"])


GRAPH_RUNS = mock.Mock()


def counting_runs(backend):
    def compile_graph(*args, **kwargs):
        graph = backend(*args, **kwargs)
        return lambda *inputs: (GRAPH_RUNS(), graph(*inputs))[1]

    return compile_graph


@contextlib.contextmanager
def running_graphs(backend):
    """mezzo knows Inductor by its name, so that one is not wrapped, and compiles anew."""
    GRAPH_RUNS.reset_mock()
    if backend == "inductor":
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
    yield
    assert GRAPH_RUNS.called == (backend == "aot_eager")
    assert backend != "inductor" or torch._dynamo.utils.counters["inductor"]


def follows_resumes_and_saves(loop, *args, **kwargs):
    run = loops.new_run(*args, **kwargs)
    with running_graphs(run.backend):
        model, optimizer, opened = LOOPS[loop](run)
    loops.require_follows(run, model)
    assert hasattr(model.lm_head.weight, "full_tensor") == run.shards
    assert_identical(opened, masters(model))
    assert mezzo.stats(optimizer).loss_scale == (2048 if "loss_scale" in run.options else 1)

    resumed = dataclasses.replace(run, resumes=True, losses=[])
    again, its_optimizer, _ = LOOPS[loop](resumed)
    assert resumed.losses == run.losses[loops.STEPS_PER_EPOCH :]
    assert mezzo.stats(its_optimizer) == mezzo.stats(optimizer)
    assert_identical(masters(again), masters(model))


def under_each(name, *args, **kwargs):
    case = functools.partial(functools.partial, follows_resumes_and_saves)
    return {f"{loop}: {name}": case(loop, *args, **kwargs) for loop in LOOPS}


SKIPPING = {case.__name__: case for case in (accelerate, trainer, fabric, lightning)}
RESUMING = {
    **under_each("DDP", BF16, ADAM),
    **under_each("FSDP2, compiled", FP16, loops.SGD, shards=True, backend="aot_eager"),
}
SLOW = {
    **under_each("DDP, compiled", FP16, loops.SGD, backend="aot_eager"),
    **under_each("FSDP2 at O1", FP16 | {"opt_level": "O1"}, ADAM, shards=True),
    **under_each("FSDP2, 8-bit moments", BF16 | {"state_dtype": "int8"}, ADAM, shards=True),
    **under_each("FSDP2, Inductor", BF16, ADAM, shards=True, backend="inductor", in_one_file=False),
    **sharded_cases.SLOW,
}


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    return ranks.launch(__file__, 2, tmp_path_factory.mktemp("trainers"))


@pytest.fixture(scope="module")
def launched_slow(tmp_path_factory):
    return ranks.launch(__file__, 2, tmp_path_factory.mktemp("trainers"), "slow")


@pytest.mark.parametrize("name", SKIPPING)
def test_two_ranks_train_as_one_process_skip_together_and_save_the_masters(launched, name):
    ranks.require_passed(launched, name)


@pytest.mark.parametrize("name", RESUMING)
def test_a_fine_tune_follows_one_process_resumes_exactly_and_opens_without_mezzo(launched, name):
    ranks.require_passed(launched, name)


@pytest.mark.parametrize("name", sharded_cases.CASES)
def test_under_fsdp2(launched, name):
    ranks.require_passed(launched, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", SLOW)
def test_more_set_ups(launched_slow, name):
    ranks.require_passed(launched_slow, name)


if __name__ == "__main__":
    # Accelerate would say "cpu:0", to which the Trainer cannot load an optimizer's checkpoint.
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    registry._COMPILER_FNS["aot_eager"] = counting_runs(registry.lookup_backend("aot_eager"))
    gc.freeze()  # The trainers collect garbage often.
    ranks.serve(SLOW if "slow" in sys.argv else SKIPPING | RESUMING | sharded_cases.CASES)
