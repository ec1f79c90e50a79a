"""What else a trainer does under FSDP2. Each case runs on two ranks."""

import functools

import lightning
import peft
import pytest
import torch
from torch import distributed, nn

import mezzo
import mezzo.hf
import mezzo.lightning
import trainers_on_ranks as loops
from toys import assert_identical, relative_error
from toys_on_ranks import masters
from trainers_on_ranks import ADAM, BF16, FP16, SGD, logged
from tuning import TOKENS, error_of_change, gpt2

CLIPS = {
    "its norm": lambda on, weights: on.clip_grad_norm_(weights, 0.01),
    "its largest element": lambda on, weights: on.clip_grad_norm_(weights, 0.01, torch.inf),
    "value": lambda on, weights: on.clip_grad_value_(weights, 0.01),
}


def accelerated(options, **changes):
    accelerator, model = loops.fsdp_accelerator(**changes), gpt2()
    mezzo.hf.enable(accelerator, **options)
    return accelerator, *accelerator.prepare(model, SGD(model.parameters()))


def own_loss(model):
    rows = TOKENS.chunk(2)[distributed.get_rank()]
    return model(rows, labels=rows).loss


def flat(tensors):
    return torch.cat([getattr(t, "full_tensor", t.detach)().flatten() for t in tensors])


def clips_the_whole_gradient(clip):
    accelerator, model, optimizer = accelerated(FP16)
    plain = gpt2()
    plain(TOKENS, labels=TOKENS).loss.backward()
    accelerator.backward(own_loss(model))
    expected = clip(nn.utils, plain.parameters())
    torch.testing.assert_close(clip(accelerator, model.parameters()), expected, rtol=3e-3, atol=0)
    gradients = flat(weight.grad for weight in mezzo.master_params(optimizer))
    assert relative_error(gradients, flat(weight.grad for weight in plain.parameters())) < 0.004

    optimizer.zero_grad()
    accelerator.backward(own_loss(model))
    if distributed.get_rank() == 1:  # An overflow in one shard stops every rank.
        model.lm_head.weight.grad.to_local()[0, 0] = torch.inf
    clip(accelerator, model.parameters())
    optimizer.step()
    assert accelerator.optimizer_step_was_skipped
    assert_identical(masters(model), gpt2().state_dict())


def the_policy_reaches_into_recomputed_layers():
    """Accelerate's own bf16 would gather every weight in 16 bits."""
    policy = mezzo.Policy(rules=[{"scope": "transformer.h.0.mlp", "class": "fp32"}])
    changes = {"mixed_precision": "bf16", "activation_checkpointing": True}
    accelerator, model, _ = accelerated({"policy": policy}, **changes)
    block, seen = model.transformer.h[0], []
    for layer in (block.attn.c_attn, block.mlp.c_fc):
        layer.register_forward_hook(lambda own, _, y: seen.append((own.weight.dtype, y.dtype)))
    accelerator.backward(own_loss(model))
    assert seen == [(torch.bfloat16,) * 2, (torch.float32,) * 2] * 2


def evaluations_before_and_between_the_steps_change_nothing():
    run = loops.new_run(FP16, SGD, shards=True)
    trainer = loops.make_trainer(run, gpt2(), eval_strategy="epoch", load_best_model_at_end=True)
    first = mezzo.hf.enable(trainer, **FP16).evaluate()["eval_loss"]
    assert first == pytest.approx(gpt2()(TOKENS, labels=TOKENS).loss.item(), rel=3e-4)
    trainer.train()
    run.losses = logged(trainer, "loss")
    loops.require_follows(run, trainer.model)
    last = logged(trainer, "eval_loss")[-1]
    assert trainer.evaluate()["eval_loss"] == last
    trainer.save_model(run.folder / "model")  # While FSDP holds the gathered weights.
    assert trainer.evaluate()["eval_loss"] == last
    trainer.train()
    assert logged(trainer, "eval_loss")[-1] < last


def fabric_with(**options):
    strategy = loops.FabricSharding(loops.shard, data_parallel_size=2, tensor_parallel_size=1)
    plugin = mezzo.lightning.Precision(**options)
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy, plugins=plugin)
    fabric.launch()
    return fabric


def without_memory():
    """The memory that it gets happens to hold what fp16 cannot."""
    with torch.device("meta"):
        model = gpt2()
    layer = model.transformer.h[0].mlp.c_fc
    layer.reset_parameters = lambda: nn.init.constant_(layer.weight, 1e30)
    return model


def fabric_fills_a_model_without_memory_evaluates_and_then_trains_its_shards():
    fabric, path = fabric_with(**FP16), loops.new_run(FP16, SGD).folder / "weights.pt"
    model, plain = fabric.setup_module(without_memory()), gpt2()
    if fabric.is_global_zero:
        torch.save(plain.state_dict(), path)
    fabric.barrier()
    fabric.load_raw(path, model)
    with torch.no_grad():
        own_loss(model)
    optimizer = fabric.setup_optimizers(SGD(model.parameters()))
    fabric.backward(own_loss(model))
    optimizer.step()
    plain(TOKENS, labels=TOKENS).loss.backward()
    SGD(plain.parameters()).step()
    (whole := gpt2()).load_state_dict(masters(model.module))
    assert error_of_change(whole, plain, gpt2()) < 0.004


def lightning_resumes_a_model_without_memory():
    run = loops.new_run(FP16, SGD, shards=True, in_one_file=False)
    unbroken, *_ = loops.with_lightning(run)
    run.resumes, run.model = True, without_memory
    assert_identical(masters(loops.with_lightning(run)[0]), masters(unbroken))


def a_model_in_16_bits_or_initialized_gets_fp32_shards():
    for model in (gpt2().bfloat16(), mezzo.initialize(gpt2())):
        start = {name: value.float() for name, value in mezzo.fp32_state_dict(model).items()}
        accelerator = mezzo.hf.enable(loops.fsdp_accelerator())
        model, optimizer = accelerator.prepare(model, SGD(model.parameters()))
        assert_identical(masters(model), start)
        accelerator.backward(own_loss(model))
        optimizer.step()
        assert not flat(masters(model).values()).equal(flat(start.values()))


def the_trainer_clips_true_gradients_if_some_weights_are_not_sharded():
    run, model = loops.new_run(FP16, SGD, shards=True), gpt2()
    trainer = loops.make_trainer(run, model, max_steps=1, save_strategy="no")
    trainer.accelerator.state.fsdp_plugin.ignored_modules = [model.transformer.wpe]
    mezzo.hf.enable(trainer, **FP16).train()
    (plain := gpt2())(TOKENS[:8], labels=TOKENS[:8]).loss.backward()
    expected = nn.utils.get_total_norm([weight.grad for weight in plain.parameters()]).item()
    # No one averages the gradient of an ignored weight, so the norm is a little larger.
    assert expected < logged(trainer, "grad_norm")[0] < 1.5 * expected


def what_cannot_be_served_is_refused():
    with pytest.raises(ValueError, match="cannot serve FSDP at O3"):
        mezzo.hf.enable(loops.fsdp_accelerator(), opt_level="O3")
    fabric, model = fabric_with(), gpt2()
    with pytest.raises(ValueError, match="parameters that fully_shard has replaced"):
        fabric.setup(model, SGD(model.parameters()))


def adapters_on_a_16_bit_base_resume_and_open_without_mezzo():
    def fit(checkpoint=None):
        config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
        trainer = loops.make_trainer(run, peft.get_peft_model(gpt2().bfloat16(), config))
        mezzo.hf.enable(trainer).train(checkpoint)
        return trainer

    run = loops.new_run(BF16, ADAM, shards=True)
    unbroken = fit()
    losses = logged(unbroken, "loss")
    assert losses[2] < losses[0]
    assert unbroken.model.transformer.wte.weight.dtype == torch.bfloat16
    exact = masters(unbroken.model)
    assert_identical(masters(fit(str(run.folder / "checkpoint-2")).model), exact)
    base = gpt2().bfloat16().float()
    opened = peft.PeftModel.from_pretrained(base, run.folder / "checkpoint-4")
    assert_identical(opened.state_dict(), exact)


def _named(*cases):
    return {case.__name__.replace("_", " "): case for case in cases}


CASES = {
    f"clipping by {name}": functools.partial(clips_the_whole_gradient, clip)
    for name, clip in CLIPS.items()
} | _named(
    the_policy_reaches_into_recomputed_layers,
    evaluations_before_and_between_the_steps_change_nothing,
    a_model_in_16_bits_or_initialized_gets_fp32_shards,
    the_trainer_clips_true_gradients_if_some_weights_are_not_sharded,
    fabric_fills_a_model_without_memory_evaluates_and_then_trains_its_shards,
    lightning_resumes_a_model_without_memory,
    what_cannot_be_served_is_refused,
)
SLOW = _named(adapters_on_a_16_bit_base_resume_and_open_without_mezzo)
