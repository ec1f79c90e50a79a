"""Each trainer's way to compile, in one process. The oracle is a plain loop in fp32."""

import functools

import accelerate
import lightning
import pytest
import torch
import transformers as hf
from torch._dynamo.backends import registry
from torch.utils.data import DataLoader

import mezzo
import mezzo.hf
import mezzo.lightning
from benchmarks.train.trainer_loops import arguments, forget_accelerators, lightning_trainer
from graph_spy import FP16, FP32, Block, fresh_spy, products
from toys import seeded
from tuning import IGNORE_LIGHTNING, error_of_change, quick_collections  # noqa: F401

pytestmark = [
    IGNORE_LIGHTNING,
    pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf"),
    pytest.mark.filterwarnings("ignore:Using `torch.compile.module.` when there are global hooks"),
]

BATCHES = seeded(3, 8, 8)
POLICY = mezzo.Policy(rules=[{"scope": "*head", "class": "fp32"}])
OPTIONS = {"dtype": "fp16", "loss_scale": 1024, "policy": POLICY}
BACKEND = "aot_eager"


@pytest.fixture
def spy(monkeypatch):
    """Accelerate takes only the names of torch's own backends."""
    for spy in fresh_spy():
        registry.lookup_backend(BACKEND)
        monkeypatch.setitem(registry._COMPILER_FNS, BACKEND, spy._backend)
        forget_accelerators()
        yield spy
        forget_accelerators()


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = torch.nn.ModuleList(Block() for _ in range(2))
        self.head = torch.nn.Linear(8, 4)

    def forward(self, x):
        target = x[:, :4].sin()
        for block in self.blocks:
            x = block(x)
        return {"loss": (self.head(x) - target).square().mean()}


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def with_trainer(model, folder):
    work = {"per_device_train_batch_size": 8, "num_train_epochs": 1, "max_grad_norm": 0}
    work |= {"lr_scheduler_type": "constant", "train_sampling_strategy": "sequential"}
    args = arguments(folder, torch_compile_backend=BACKEND, **work)
    data = [{"x": row} for row in BATCHES.flatten(0, 1)]
    trainer = hf.Trainer(model, args, train_dataset=data, optimizers=(sgd(model), None))
    mezzo.hf.enable(trainer, **OPTIONS).train()


def with_accelerate(model, folder, **changes):
    dynamo = accelerate.utils.TorchDynamoPlugin(BACKEND, fullgraph=True, **changes)
    accelerator = mezzo.hf.enable(accelerate.Accelerator(cpu=True, dynamo_plugin=dynamo), **OPTIONS)
    model, optimizer = accelerator.prepare(model, sgd(model))
    for batch in BATCHES:
        accelerator.backward(model(batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()


class Module(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(batch)["loss"]

    def configure_optimizers(self):
        return sgd(self)


def with_lightning(model, folder):
    trainer = lightning_trainer(plugins=mezzo.lightning.Precision(**OPTIONS), max_epochs=1)
    module = torch.compile(Module(model), backend=BACKEND, fullgraph=True)
    trainer.fit(module, DataLoader(BATCHES, batch_size=None))


def with_fabric(model, folder):
    fabric = lightning.Fabric(accelerator="cpu", plugins=mezzo.lightning.Precision(**OPTIONS))
    compiled = torch.compile(model, backend=BACKEND, fullgraph=True)
    model, optimizer = fabric.setup(compiled, sgd(model))
    for batch in BATCHES:
        fabric.backward(model(batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()


LOOPS = {
    "Trainer": with_trainer,
    "Accelerate": with_accelerate,
    "Accelerate by regions": functools.partial(with_accelerate, use_regional_compilation=True),
    "Lightning": with_lightning,
    "Fabric": with_fabric,
}


@pytest.mark.parametrize("loop", LOOPS)
def test_the_model_is_compiled_once_by_its_policy_and_trains_as_in_fp32(loop, spy, tmp_path):
    model, expected = Net(), Net()
    optimizer = sgd(expected)
    for batch in BATCHES:
        expected(batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    LOOPS[loop](model, tmp_path)
    assert products(spy.forward) == [FP16, FP16, FP32]
    assert error_of_change(model, expected, Net()) < 0.004
