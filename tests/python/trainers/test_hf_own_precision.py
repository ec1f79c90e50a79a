"""A trainer's own `bf16`, `fp16` or `mixed_precision` chooses the type, and does nothing else."""

import accelerate
import pytest
import torch
import transformers as hf

import mezzo
import mezzo.hf
from benchmarks.train.trainer_loops import arguments, forget_accelerators
from toys import assert_identical, loss_of, mlp
from tuning import EXAMPLES, flat, gpt2, quick_collections  # noqa: F401

NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16"}


@pytest.fixture(autouse=True)
def _apart():
    forget_accelerators()
    yield
    forget_accelerators()


def make_trainer(folder, **changes):
    args = arguments(folder, max_steps=2, per_device_train_batch_size=2, **changes)
    return hf.Trainer(gpt2(), args, train_dataset=EXAMPLES)


def with_scaler(accelerator):
    """As on a GPU. On a CPU, Accelerate's own fp16 does nothing."""
    accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu", 8)
    return accelerator


def test_the_trainers_flag_gives_the_same_run_as_dtype(dtype, tmp_path):
    expected = mezzo.hf.enable(make_trainer(tmp_path), dtype=dtype, loss_scale=1024)
    expected.train()
    trainer = make_trainer(tmp_path, **{NAMES[dtype]: True})
    if dtype == torch.float16:
        with_scaler(trainer.accelerator)
    mezzo.hf.enable(trainer, loss_scale=1024).train()
    assert trainer.model.lm_head.weight.dtype == dtype
    assert trainer.accelerator.mixed_precision == NAMES[dtype]
    assert_identical(flat(trainer.model), flat(expected.model))


@pytest.mark.parametrize("enables_first", [True, False])
def test_no_autocast_and_no_scaler_of_accelerates_remains(enables_first):
    """At O0 they would be all that differs from plain fp32."""
    accelerator = with_scaler(accelerate.Accelerator(cpu=True, mixed_precision="fp16"))
    if enables_first:
        mezzo.hf.enable(accelerator, opt_level="O0")
    model, plain = mlp(), mlp()
    model, optimizer = accelerator.prepare(model, torch.optim.NAdam(model.parameters()))
    mezzo.hf.enable(accelerator, opt_level="O0")
    casting = []
    model[0].register_forward_hook(lambda *_: casting.append(torch.is_autocast_enabled("cpu")))
    accelerator.backward(loss_of(model))
    optimizer.step()
    assert casting == [False]
    loss_of(plain).backward()
    torch.optim.NAdam(plain.parameters()).step()
    assert_identical(model[0].weight.grad, plain[0].weight.grad)
    assert_identical(model.state_dict(), plain.state_dict())


def test_unwrapping_a_model_that_was_prepared_earlier_keeps_its_casts():
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    model = accelerator.prepare(mlp())
    mezzo.hf.enable(accelerator, policy=mezzo.Policy(rules=[{"scope": "3", "class": "fp32"}]))
    forward = model.forward
    assert accelerator.unwrap_model(model, keep_fp32_wrapper=False).forward is forward


@pytest.mark.parametrize(
    ("handler", "options", "scales"),
    [
        ({"init_scale": 64, "growth_factor": 4, "growth_interval": 2}, {}, [64, 256]),
        ({"enabled": False}, {}, [1, 1]),
        ({"init_scale": 64}, {"loss_scale": 8}, [8, 8]),
    ],
)
def test_the_settings_of_its_scaler_are_those_of_the_loss_scale(handler, options, scales):
    handlers = [accelerate.GradScalerKwargs(**handler)]
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="fp16", kwargs_handlers=handlers)
    model = mlp()
    mezzo.hf.enable(accelerator, **options)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    for scale in scales:
        accelerator.backward(loss_of(model))
        optimizer.step()
        optimizer.zero_grad()
        assert mezzo.stats(optimizer).loss_scale == scale


def test_a_checkpoint_of_the_trainers_own_fp16_resumes(tmp_path):
    stock = make_trainer(tmp_path, fp16=True, save_strategy="steps", save_steps=1)
    with_scaler(stock.accelerator)
    stock.train()
    assert (tmp_path / "checkpoint-1" / "scaler.pt").exists()
    trainer = mezzo.hf.enable(make_trainer(tmp_path, fp16=True), loss_scale=1024)
    trainer.train(str(tmp_path / "checkpoint-1"))
    assert [entry["step"] for entry in trainer.optimizer.state.values()][:1] == [2]


def test_another_dtype_is_refused_and_the_same_one_is_not(tmp_path):
    trainer = make_trainer(tmp_path, bf16=True)
    with pytest.raises(
        ValueError, match=r'dtype="fp16" beside .* bf16: .*fp16=True and bf16=False'
    ):
        mezzo.hf.enable(trainer, dtype=torch.float16)
    assert trainer.accelerator.native_amp
    assert trainer.model.dtype == torch.float32
    assert mezzo.hf.enable(trainer, dtype="bfloat16").model.lm_head.weight.dtype == torch.bfloat16
