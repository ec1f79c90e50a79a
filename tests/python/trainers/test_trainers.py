"""What holds under each of the four trainers. The oracle is a plain loop in fp32."""

import copy

import pytest
import safetensors.torch
import torch
import transformers as hf

import mezzo
from benchmarks.train.trainer_loops import LOOPS, Job
from toys import assert_identical, run_python
from tuning import (
    IGNORE_LIGHTNING,
    TOKENS,
    error_of_change,
    flat,
    gpt2,
    overflow_in,
    quick_collections,  # noqa: F401
)

pytestmark = [IGNORE_LIGHTNING]

RECIPES = {
    "bf16": {},
    "fp16": {"dtype": "fp16", "loss_scale": mezzo.LossScale(1024, growth_interval=3)},
    "O1 fp16": {"opt_level": "O1", "dtype": "fp16", "loss_scale": 1024},
    "O3": {"opt_level": "O3"},
    "int8": {"state_dtype": "int8"},
}
each_loop = pytest.mark.parametrize("loop", LOOPS)


def plain_loop(job, leave_out=()):
    optimizer, scheduler = job.optimizers()
    for step, rows in enumerate(job.tokens.repeat(job.epochs, 1).split(job.batch * job.accumulate)):
        if step not in leave_out:
            job.model(rows, labels=rows).loss.backward()
            torch.nn.utils.clip_grad_norm_(job.model.parameters(), job.max_grad_norm)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return optimizer


def loss_of(model):
    return model.eval()(TOKENS, labels=TOKENS).loss.item()


@each_loop
@pytest.mark.parametrize("recipe", ["bf16", "fp16", "O1 fp16"])
@pytest.mark.parametrize("limit", [0.05, 1e3], ids=["clipped", "whole"])
def test_accumulation_clipping_and_a_skipped_step_move_weights_as_in_fp32(
    loop, recipe, limit, tmp_path
):
    work = {"accumulate": 2, "lr": 0.05, "max_grad_norm": limit, "optimizer_type": torch.optim.SGD}
    model, expected = gpt2(), gpt2()
    rate = plain_loop(Job(expected, TOKENS, tmp_path, **work), [1]).param_groups[0]["lr"]
    overflow_in([2], model.transformer.ln_f.weight)
    optimizer = LOOPS[loop](Job(model, TOKENS, tmp_path, RECIPES[recipe], **work))
    assert error_of_change(model, expected, gpt2()) < (0.03 if recipe == "bf16" else 0.004)
    assert optimizer.param_groups[0]["lr"] == rate > 0
    assert mezzo.stats(optimizer).skipped_steps == 1
    assert mezzo.stats(optimizer).loss_scale == {"bf16": 1, "fp16": 512, "O1 fp16": 1024}[recipe]


@each_loop
def test_a_fine_tune_reaches_the_loss_of_fp32(loop, dtype, tmp_path):
    work = {"batch": 8, "epochs": 8, "lr": 5e-3}
    model, expected = gpt2(), gpt2()
    plain_loop(Job(expected, TOKENS, tmp_path, **work))
    LOOPS[loop](Job(model, TOKENS, tmp_path, {"dtype": dtype, "loss_scale": 1024}, **work))
    assert model.lm_head.weight.dtype == dtype
    assert loss_of(model) == pytest.approx(loss_of(expected), rel=0.01)
    assert loss_of(model) < 0.8 * loss_of(gpt2())


@each_loop
@pytest.mark.parametrize("recipe", ["bf16", "fp16", "O3", "int8"])
def test_a_resumed_run_equals_the_unbroken_one(loop, recipe, tmp_path):
    def run(**changes):
        job = Job(gpt2(), TOKENS, tmp_path, RECIPES[recipe], accumulate=2, epochs=2, **changes)
        steps = []
        job.after_step = lambda: steps.append(1)
        optimizer = LOOPS[loop](job)
        return len(steps), mezzo.stats(optimizer), flat(job.model), optimizer.state_dict()["state"]

    unbroken, resumed = run(saves=True), run(resumes=True)
    assert (unbroken[0], resumed[0]) == (8, 4)
    assert resumed[1] == unbroken[1]
    assert_identical(resumed[2:], unbroken[2:])
    assert isinstance(resumed[3][0]["exp_avg"], dict) == (recipe == "int8")


def stored_weights(loop, folder):
    if loop == "Lightning":
        stored = torch.load(folder / "epoch=0.ckpt")["state_dict"]
        return {key.removeprefix("network."): value for key, value in stored.items()}
    if loop == "Fabric":
        return torch.load(folder / "0.ckpt")["model"]
    return safetensors.torch.load_file(next(folder.glob("*/model.safetensors")))


@each_loop
def test_checkpoints_and_save_pretrained_hold_the_exact_masters(loop, dtype, tmp_path):
    model = gpt2()
    model.transformer.wte.requires_grad_(False)  # The first weight, whose type a config records.
    weights = list(model.parameters())
    options = {"dtype": dtype, "loss_scale": 1024}
    LOOPS[loop](Job(model, TOKENS, tmp_path, options, batch=8, saves=True))
    exact = mezzo.fp32_state_dict(model)
    assert not flat(model).equal(flat(model).to(dtype).float())
    stored = stored_weights(loop, tmp_path)
    assert_identical(stored, {key: exact[key] for key in stored})
    assert len(stored) >= len(weights)

    copy.deepcopy(model).save_pretrained(tmp_path / "model")
    assert_identical(hf.GPT2LMHeadModel.from_pretrained(tmp_path / "model").state_dict(), exact)
    assert list(map(id, model.parameters())) == list(map(id, weights))


def test_the_trainers_packages_are_optional():
    result = run_python("""
        import sys
        sys.modules.update(dict.fromkeys(["accelerate", "lightning", "peft", "transformers"]))
        import mezzo.hf
        try:
            import mezzo.lightning
        except ImportError as error:
            print(error)
    """)
    assert "pip install lightning" in result.stdout
