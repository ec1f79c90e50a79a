"""`mezzo.lightning.Precision`: what is particular to Lightning's Trainer and to Fabric."""

import copy
import csv

import lightning
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

import mezzo
from benchmarks.train.trainer_loops import lightning_trainer
from mezzo.lightning import Precision
from toys import assert_identical, loss_of, mlp, relative_error, true_gradients
from tuning import IGNORE_LIGHTNING, error_of_change, flat, overflow_in, t5

pytestmark = [IGNORE_LIGHTNING]

SEEDS = DataLoader(range(4), batch_size=None)


class Regression(lightning.LightningModule):
    def __init__(self, optimizer_type=torch.optim.SGD):
        super().__init__()
        self.network, self.optimizer_type, self.lr = mlp(), optimizer_type, 0.1

    def training_step(self, seed):
        return loss_of(self.network, seed)

    def validation_step(self, seed):
        self.log("loss", loss_of(self.network, seed), batch_size=1)

    def predict_step(self, seed):
        return self.network(torch.ones(2, 8))

    def configure_optimizers(self):
        return self.optimizer_type(self.parameters(), self.lr)


def fit(module, plugin=None, **changes):
    trainer = lightning_trainer(plugins=plugin, max_epochs=1, limit_val_batches=0, **changes)
    trainer.fit(module, SEEDS)
    return trainer


def assert_trains_as_in_fp32(make, dtype, **changes):
    plain, module = make(), make()
    fit(plain, **changes)
    fit(module, Precision(dtype=dtype, loss_scale=1024), **changes)
    assert module.network[0].weight.dtype == dtype
    assert error_of_change(module, plain, make()) < 8 * torch.finfo(dtype).eps


def test_clipping_by_value(dtype):
    clipping = {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"}
    assert_trains_as_in_fp32(Regression, dtype, **clipping)


def test_an_optimizer_that_evaluates_the_step_again():
    def lbfgs(weights, lr):
        return torch.optim.LBFGS(weights, lr, max_iter=2, history_size=1)

    assert_trains_as_in_fp32(lambda: Regression(lbfgs), torch.float16)


def test_a_step_may_use_weights_outside_their_modules(dtype):
    class Direct(Regression):
        def training_step(self, seed):
            return loss_of(lambda x: x @ self.network[0].weight.T[:, :4], seed)

    assert_trains_as_in_fp32(Direct, dtype)


def test_manual_optimization_with_two_optimizers(dtype):
    class Alternating(Regression):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, seed):
            for optimizer in self.optimizers():
                with optimizer.toggle_model():
                    self.manual_backward(loss_of(self.network, seed))
                    self.clip_gradients(optimizer, 0.1)
                    optimizer.step()
                    optimizer.zero_grad()

        def configure_optimizers(self):
            return [
                torch.optim.SGD(p.parameters(), 0.1) for p in (self.network[:2], self.network[2:])
            ]

    assert_trains_as_in_fp32(Alternating, dtype)


class Watched(Regression):
    def __init__(self):
        super().__init__()
        self.norms = []

    def on_before_optimizer_step(self, optimizer):
        self.norms.append(torch.nn.utils.get_total_norm([w.grad for w in self.parameters()]).item())


@pytest.mark.parametrize("limit", [None, 0.01])
def test_the_logger_gets_the_true_norm_the_scale_and_the_skips(dtype, limit, tmp_path):
    plain, module = Watched(), Regression()
    fit(plain, gradient_clip_val=limit)
    overflow_in([3], module.network[1].weight)
    plugin = Precision(dtype=dtype, loss_scale=mezzo.LossScale(1024))
    fit(module, plugin, gradient_clip_val=limit, logger=CSVLogger(tmp_path), log_every_n_steps=1)
    rows = list(csv.DictReader(next(tmp_path.rglob("metrics.csv")).read_text().splitlines()))
    norms, scales, skips = (
        [float(row[f"mezzo/{key}"]) for row in rows]
        for key in ("grad_norm", "loss_scale", "skipped_steps")
    )
    assert norms == pytest.approx([*plain.norms[:3], float("inf")], rel=0.02)
    assert (scales, skips) == ([1024, 1024, 1024, 512], [0, 0, 0, 1])


def test_the_hook_before_a_step_sees_true_gradients_at_o1():
    plain, module = Watched(), Watched()
    fit(plain)
    fit(module, Precision(dtype="fp16", opt_level="O1", loss_scale=1024))
    assert module.norms == pytest.approx(plain.norms, rel=0.01)


def test_validate_predict_and_a_checkpoint_of_weights_only(dtype, tmp_path):
    module, trainer = Regression(), lightning_trainer(plugins=Precision(dtype=dtype))
    expected = lightning_trainer().validate(Regression(), SEEDS, verbose=False)[0]
    assert trainer.validate(module, SEEDS, verbose=False)[0] == pytest.approx(expected, rel=0.01)
    assert trainer.predict(module, SEEDS)[0].dtype == torch.float32
    trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
    opened = Regression.load_from_checkpoint(tmp_path / "weights.ckpt")
    assert_identical(opened.state_dict(), Regression().state_dict())


def test_the_search_for_a_learning_rate_leaves_no_trace(tmp_path):
    def run(search):
        module = Regression(torch.optim.AdamW)
        trainer = lightning_trainer(
            plugins=Precision(), max_epochs=1, limit_val_batches=0, default_root_dir=tmp_path
        )
        if search:
            Tuner(trainer).lr_find(module, SEEDS, num_training=13, update_attr=False)
        trainer.fit(module, SEEDS)
        return flat(module)

    assert_identical(run(search=True), run(search=False))


@pytest.mark.parametrize("kind", [lightning_trainer, lightning.Fabric], ids=["Trainer", "Fabric"])
@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"strategy": "fsdp"}, "FSDP"),
        ({"precision": "bf16-mixed"}, "precision=bf16-mixed"),
    ],
)
def test_other_strategies_and_precisions_are_refused_at_once(kind, changes, name):
    with pytest.raises(ValueError, match=name):
        kind(accelerator="cpu", plugins=Precision(), **changes)


def test_what_cannot_be_served_is_refused_before_the_model_changes():
    module = Regression()
    with pytest.raises(ValueError, match=r"cannot serve .*gradient_clip_val=2"):
        fit(module, Precision(max_grad_norm=1), gradient_clip_val=2)
    assert module.network[0].weight.dtype == torch.float32


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_weights_are_averaged(level, dtype):
    plain, module = Regression(), Regression()
    fit(plain, callbacks=[callbacks.EMAWeightAveraging(decay=0.9)])
    precision = Precision(opt_level=level, dtype=dtype, loss_scale=1024)
    fit(module, precision, callbacks=[callbacks.EMAWeightAveraging(decay=0.9)])
    assert error_of_change(module, plain, Regression()) < 0.03


def test_a_teacher_that_is_averaged_by_hand_keeps_its_small_updates(dtype):
    class Distilling(Regression):
        def __init__(self):
            super().__init__()
            self.teacher = copy.deepcopy(self.network).requires_grad_(False)

        def on_train_batch_end(self, *args):
            for mean in self.teacher.parameters():
                mean.data.mul_(0.9999).add_(torch.ones_like(mean, dtype=dtype), alpha=0.0001)

    module = Distilling()
    fit(module, Precision(dtype=dtype, loss_scale=1024))
    assert module.network[0].weight.dtype == dtype
    expected = 1 + (mlp()[0].weight.to(dtype).float() - 1) * 0.9999 ** len(SEEDS)
    torch.testing.assert_close(module.teacher[0].weight.float(), expected, rtol=0, atol=1e-6)


def test_an_optimizer_that_lightning_was_not_given_is_noticed():
    class Private(Regression):
        def training_step(self, seed):
            self.manual_backward(loss_of(self.network, seed))

        def configure_optimizers(self):
            return []

    module = Private()
    module.automatic_optimization = False
    with pytest.raises(RuntimeError, match="configure_optimizers"):
        fit(module, Precision())


def fabric_with(**options):
    return lightning.Fabric(accelerator="cpu", plugins=Precision(**options))


def test_fabric_takes_model_and_optimizer_apart_and_clips_by_value(dtype):
    plain, fabric = mlp(), fabric_with(dtype=dtype, loss_scale=1024)
    loss_of(plain).backward()
    model = fabric.setup_module(mlp())
    with pytest.raises(RuntimeError, match=r"pass the optimizer to fabric\.setup"):
        fabric.backward(loss_of(model))
    optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters()))
    fabric.backward(loss_of(model))
    fabric.clip_gradients(model, optimizer, clip_val=0.02)
    expected = plain[0].weight.grad.clamp(-0.02, 0.02)
    assert relative_error(true_gradients(optimizer)[0], expected) < 8 * torch.finfo(dtype).eps


def test_a_fabric_module_can_be_copied():
    model = mlp()
    model, _ = fabric_with().setup(model, torch.optim.SGD(model.parameters()))
    twin = copy.deepcopy(model)
    assert_identical(loss_of(twin), loss_of(model))
    assert twin.module[0].weight is not model.module[0].weight


def test_fabric_takes_an_overflow_for_an_error_only_without_a_scale():
    def clip_overflow(dtype):
        fabric, model = fabric_with(dtype=dtype), mlp()
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters()))
        fabric.backward(loss_of(model) * torch.inf)
        return fabric.clip_gradients(model, optimizer, max_norm=1)

    assert not clip_overflow("fp16").isfinite()
    with pytest.raises(RuntimeError, match="error_if_nonfinite=False"):
        clip_overflow("bf16")


def test_fp32_modules_are_kept_inside_a_lightning_module():
    module = Regression()
    module.t5 = t5()
    fit(module, Precision(dtype="fp16"))
    layer = module.t5.encoder.block[0].layer[1].DenseReluDense
    assert (layer.wi.weight.dtype, layer.wo.weight.dtype) == (torch.float16, torch.float32)
