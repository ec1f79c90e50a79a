"""Each trainer under DDP, against one process of plain PyTorch. This is the ranks' script too."""

import functools

import pytest
import torch
from torch import distributed, nn

import mezzo
import ranks
from toys import assert_identical, mlp, relative_error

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
    masters = mezzo.fp32_state_dict(model.body)
    ranks.require_same_everywhere(masters)
    assert model.body[0].weight.dtype == torch.float16
    assert (mezzo.stats(optimizer).skipped_steps, mezzo.stats(optimizer).loss_scale) == (1, 512)
    assert all(relative_error(masters[k], v) < 0.01 for k, v in plain.state_dict().items())
    assert_identical({key.split("body.")[1]: value for key, value in saved.items()}, masters)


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


CASES = {case.__name__: case for case in (accelerate, trainer, fabric, lightning)}


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    return ranks.launch(__file__, 2, tmp_path_factory.mktemp("trainers"))


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_train_as_one_process_skip_together_and_save_the_masters(launched, name):
    ranks.require_passed(launched, name)


if __name__ == "__main__":
    ranks.serve(CASES)
