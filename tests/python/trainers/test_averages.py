"""Averages of weights at O2: Lightning's callbacks, `AveragedModel` and schedule-free optimizers.

The rates are so small that a 16-bit weight would lose most of each update.
"""

import functools

import lightning
import pytest
import schedulefree
import torch
import transformers as hf
from lightning.pytorch import callbacks
from torch.optim import swa_utils
from torch.utils.data import DataLoader

import mezzo
import mezzo.hf
from benchmarks.train.trainer_loops import arguments, forget_accelerators, lightning_trainer
from mezzo.lightning import Precision
from toys import (
    assert_identical,
    backward,
    loss_of,
    mlp,
    prepared,
    through_a_file,
    train,
    true_gradients,
)
from tuning import (
    EXAMPLES,
    IGNORE_LIGHTNING,
    error_of_change,
    flat,
    gpt2,
    quick_collections,  # noqa: F401
)

pytestmark = [IGNORE_LIGHTNING]

RATE = 1e-3
SEEDS = DataLoader(range(2), batch_size=None)
CALLBACKS = {
    "EMA": functools.partial(callbacks.EMAWeightAveraging, decay=0.9),
    "mean": callbacks.WeightAveraging,
    "SWA": functools.partial(callbacks.StochasticWeightAveraging, RATE, 1),
}


def sgd(weights):
    return torch.optim.SGD([weight for weight in weights if weight.requires_grad], RATE)


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = mlp()
        self.network[0].bias.requires_grad_(False).data.fill_(0.125)  # Exact in 16 bits.

    def training_step(self, seed):
        return loss_of(self.network, seed)

    def validation_step(self, seed):
        return loss_of(self.network, seed)

    def configure_optimizers(self):
        return sgd(self.parameters())


def fit(callback, folder, plugin=None, validates_first=False, checkpoint=None):
    saving = callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    module = Regression()
    trainer = lightning_trainer(
        plugins=plugin,
        max_epochs=4,
        enable_checkpointing=True,
        callbacks=[CALLBACKS[callback](), saving],
    )
    if validates_first:  # Then the callback copies a model that is converted already.
        trainer.validate(module, SEEDS, verbose=False)
    trainer.fit(module, SEEDS, SEEDS, ckpt_path=checkpoint)
    return module


@pytest.mark.filterwarnings("ignore:Checkpoint directory .* exists")
@pytest.mark.parametrize("callback", CALLBACKS)
@pytest.mark.parametrize("validates_first", [False, True])
def test_lightnings_averages_follow_fp32_and_resume_exactly(
    callback, validates_first, dtype, tmp_path
):
    def run(**changes):
        plugin = Precision(dtype=dtype, loss_scale=1024)
        return fit(callback, tmp_path, plugin, validates_first, **changes)

    plain, module = fit(callback, tmp_path / "plain"), run()
    assert module.network[0].weight.dtype == dtype
    assert error_of_change(module, plain, Regression()) < 0.03
    if callback != "SWA":  # The others store the average as the model.
        opened = Regression.load_from_checkpoint(tmp_path / "epoch=3.ckpt")
        assert_identical(flat(opened), flat(module))
    assert_identical(flat(run(checkpoint=tmp_path / "epoch=1.ckpt")), flat(module))


AVERAGES = {
    "mean": {},
    "multi_avg_fn": {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9), "use_buffers": True},
    "avg_fn": {"avg_fn": swa_utils.get_ema_avg_fn(0.9)},
}


@pytest.mark.parametrize("average", AVERAGES)
@pytest.mark.parametrize("is_copied_first", [True, False])
def test_an_averaged_model_is_the_average_of_the_masters(average, is_copied_first, dtype):
    model, twin = Regression().network, Regression().network
    expected = swa_utils.AveragedModel(twin, **AVERAGES[average])
    if is_copied_first:
        averaged = swa_utils.AveragedModel(model, **AVERAGES[average])
    model, optimizer = mezzo.initialize(model, sgd(model.parameters()), dtype=dtype, loss_scale=256)
    if not is_copied_first:
        averaged = swa_utils.AveragedModel(model, **AVERAGES[average])
    for seed in range(4):
        train(model, optimizer, [seed])
        twin.load_state_dict(mezzo.fp32_state_dict(model))
        averaged.update_parameters(model)
        expected.update_parameters(twin)
    torch.testing.assert_close(flat(averaged), flat(expected), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", ["AdamWScheduleFree", "RAdamScheduleFree", "SGDScheduleFree"])
@pytest.mark.parametrize("foreach", [False, True])
def test_a_schedule_free_optimizer_moves_the_masters_between_its_points(name, foreach, dtype):
    kind = functools.partial(getattr(schedulefree, name), foreach=foreach)
    model, optimizer = prepared(mlp(), kind, RATE, dtype=dtype, loss_scale=256)
    twin = mlp()
    oracle = kind(twin.parameters(), lr=RATE)
    for seed in range(8):
        optimizer.train()
        oracle.train()
        backward(loss_of(model, seed), optimizer)
        for weight, gradient in zip(twin.parameters(), true_gradients(optimizer), strict=True):
            weight.grad = gradient
        for each in (optimizer, oracle):
            each.step()
            each.zero_grad()
            each.eval()
        torch.testing.assert_close(flat(model), flat(twin), rtol=1e-6, atol=1e-7)
    assert not flat(twin).equal(flat(mlp()))


def test_the_wrapper_makes_an_initialized_optimizer_schedule_free_and_resumes(dtype):
    def wrapped(optimizer):
        (wrapper := schedulefree.ScheduleFreeWrapper(optimizer, weight_decay_at_y=0.1)).train()
        return wrapper

    def make():
        model, base = prepared(mlp(), torch.optim.SGD, RATE, dtype=dtype, loss_scale=256)
        return model, wrapped(base)

    model, optimizer = make()
    twin = mlp()
    oracle = wrapped(torch.optim.SGD(twin.parameters(), RATE))
    for seed in range(4):
        backward(loss_of(model, seed), optimizer.base)
        for weight, gradient in zip(twin.parameters(), true_gradients(optimizer.base), strict=True):
            weight.grad = gradient
        for each in (optimizer, oracle):
            each.step()
            each.zero_grad()
        torch.testing.assert_close(flat(model), flat(twin), rtol=1e-5, atol=1e-7)
    resumed = make()
    for source, target in zip((model, optimizer), resumed, strict=True):
        target.load_state_dict(through_a_file(source.state_dict()))
    for network, wrapper in ((model, optimizer), resumed):
        backward(loss_of(network), wrapper.base)
        wrapper.step()
    assert_identical(flat(resumed[0]), flat(model))


def test_the_trainers_schedule_free_optimizer_evaluates_saves_and_resumes(dtype, tmp_path):
    def make():
        forget_accelerators()
        work = {"max_steps": 4, "per_device_train_batch_size": 2, "learning_rate": RATE}
        work |= {"optim": "schedule_free_sgd", "lr_scheduler_type": "constant"}
        work |= {"eval_strategy": "steps", "eval_steps": 2}
        args = arguments(tmp_path, save_strategy="steps", save_steps=2, **work)
        return hf.Trainer(gpt2(), args, train_dataset=EXAMPLES, eval_dataset=EXAMPLES[:2])

    (plain := make()).train()
    (trainer := mezzo.hf.enable(make(), dtype=dtype, loss_scale=1024)).train()
    assert error_of_change(trainer.model, plain.model, gpt2()) < 0.03
    resumed = mezzo.hf.enable(make(), dtype=dtype, loss_scale=1024)
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert_identical(flat(resumed.model), flat(trainer.model))
    forget_accelerators()
