"""`mezzo.hf.enable`: what is particular to the Trainer and to PEFT."""

import copy
from types import SimpleNamespace

import accelerate
import peft
import pytest
import safetensors.torch
import torch
import transformers as hf
from torch import nn

import mezzo
import mezzo.hf
from apex_toys import fresh_amp  # noqa: F401
from benchmarks.train.trainer_loops import arguments, forget_accelerators
from mezzo.apex import amp
from toys import assert_identical, mlp, relative_error, through_a_file
from tuning import (
    EXAMPLES,
    TOKENS,
    error_of_change,
    flat,
    gpt2,
    overflow_in,
    quick_collections,  # noqa: F401
    t5,
)


@pytest.fixture(autouse=True)
def _apart():
    forget_accelerators()
    yield
    forget_accelerators()


@pytest.fixture
def make(tmp_path):
    def make(model, kind=hf.Trainer, parts=None, **changes):
        work = {"max_steps": 4, "per_device_train_batch_size": 2, "learning_rate": 1e-3} | changes
        is_seq2seq = kind is hf.Seq2SeqTrainer
        args_kind = hf.Seq2SeqTrainingArguments if is_seq2seq else hf.TrainingArguments
        data = {"train_dataset": EXAMPLES, "eval_dataset": EXAMPLES}
        return kind(model, arguments(tmp_path, args_kind, **work), **data | (parts or {}))

    return make


def enabled(trainer, dtype="bf16"):
    return mezzo.hf.enable(trainer, dtype=dtype, loss_scale=1024)


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


@pytest.mark.parametrize("limit", [0, 0.1])
def test_the_log_has_the_true_norm_the_scale_and_the_skips(make, dtype, limit):
    plain, trainer = (make(gpt2(), logging_steps=1, max_grad_norm=limit) for _ in range(2))
    plain.train()
    overflow_in([3], trainer.model.transformer.ln_f.weight)
    mezzo.hf.enable(trainer, dtype=dtype, loss_scale=mezzo.LossScale(1024)).train()
    expected = [*logged(plain, "grad_norm")[:3], float("inf")]
    assert logged(trainer, "grad_norm") == pytest.approx(expected, rel=0.01)
    assert logged(trainer, "loss_scale") == [1024, 1024, 1024, 512]
    assert logged(trainer, "skipped_steps") == [0, 0, 0, 1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_model_init_resumes_within_an_epoch_with_dropout_and_recomputation(
    make, dtype, reentrant, tmp_path
):
    trainer = make(
        None,
        parts={"model_init": lambda: gpt2(dropout=0.1)},
        save_strategy="steps",
        save_steps=2,
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": reentrant},
    )
    enabled(trainer, dtype).train()
    unbroken = trainer.model
    trainer.train(str(tmp_path / "checkpoint-2"))
    assert trainer.model is not unbroken
    assert trainer.model.lm_head.weight.dtype == dtype
    assert_identical(flat(trainer.model), flat(unbroken))


def test_the_best_model_comes_back_exactly(make, dtype, tmp_path):
    every_two = {
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_strategy": "steps",
        "save_steps": 2,
    }
    trainer = make(gpt2(), **every_two, load_best_model_at_end=True, greater_is_better=True)
    enabled(trainer, dtype).train()
    best = hf.GPT2LMHeadModel.from_pretrained(tmp_path / "checkpoint-2")
    assert_identical(flat(trainer.model), flat(best))
    assert trainer.evaluate()["eval_loss"] == logged(trainer, "eval_loss")[0]


def test_predict_needs_no_training_and_returns_fp32(make):
    expected = gpt2()(TOKENS).logits
    logits = torch.from_numpy(enabled(make(gpt2())).predict(EXAMPLES).predictions)
    assert logits.dtype == torch.float32
    assert 0 < relative_error(logits, expected) < 0.01


def test_a_loss_of_the_users_may_read_weights_and_stays_in_fp32(make):
    class OwnLoss(hf.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            hidden = model.transformer(inputs["input_ids"]).last_hidden_state
            logits = hidden @ model.lm_head.weight.T
            assert logits.dtype == torch.float32
            return nn.functional.cross_entropy(logits.flatten(0, 1), inputs["labels"].flatten())

    expected = make(gpt2(), OwnLoss).train().training_loss
    assert enabled(make(gpt2(), OwnLoss)).train().training_loss == pytest.approx(expected, rel=0.01)


def test_a_plain_module_is_saved_in_fp32(make, tmp_path):
    trainer = enabled(make(mlp()))
    trainer.save_model()
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert_identical(stored, mlp().state_dict())


def test_an_optimizer_from_outside_torch_steps_the_masters(make):
    plain, trainer = (make(gpt2(), optim="adafactor") for _ in range(2))
    plain.train()
    enabled(trainer, "fp16").train()
    assert plain.evaluate()["eval_loss"] == pytest.approx(trainer.evaluate()["eval_loss"], rel=1e-3)


def loud_t5():
    """Its feed-forward layers return more than fp16 can hold, as those of pretrained T5s do."""
    model = t5()
    layer = model.encoder.block[0].layer[1].DenseReluDense
    layer.wi.weight.data *= 100
    layer.wo.weight.data *= 2e3
    return model


def test_seq2seq_trains_and_generates_with_its_fp32_modules(make):
    work = {"predict_with_generate": True, "generation_max_length": 4, "optim": "sgd"}
    plain, trainer = (make(loud_t5(), hf.Seq2SeqTrainer, **work) for _ in range(2))
    assert (
        not mezzo.initialize(loud_t5(), dtype="fp16")
        .encoder.block[0]
        .layer[1](torch.randn(4, 32))
        .isfinite()
        .all()
    )
    plain.train()
    enabled(trainer, "fp16").train()
    layer = trainer.model.encoder.block[0].layer[1].DenseReluDense
    assert (layer.wi.weight.dtype, layer.wo.weight.dtype) == (torch.float16, torch.float32)
    assert error_of_change(trainer.model, plain.model, loud_t5()) < 0.03
    assert (trainer.predict(EXAMPLES).predictions == plain.predict(EXAMPLES).predictions).all()


def fp32_matrices(model):
    return {n for n, w in model.named_parameters() if w.dim() == 2 and w.dtype == torch.float32}


def test_only_the_strict_fp32_modules_hold_for_bf16_as_in_from_pretrained(dtype):
    model = nn.ModuleDict({"network": gpt2()})  # "wo" is in that name, but outside the model.
    model.network._keep_in_fp32_modules = {"c_fc", "wo"}
    model.network._keep_in_fp32_modules_strict = {"wp"}
    mezzo.hf.enable(accelerate.Accelerator(cpu=True), dtype=dtype).prepare(model)
    loose = {"transformer.h.0.mlp.c_fc.weight"} if dtype == torch.float16 else set()
    assert fp32_matrices(model.network) == {"transformer.wpe.weight"} | loose


def test_fp32_modules_join_a_policy_file_with_a_single_rule(tmp_path):
    (tmp_path / "policy.toml").write_text('[rule]\nop = "embedding"\nclass = "fp32"\n')
    options = {"dtype": "fp16", "policy": tmp_path / "policy.toml"}
    model = mezzo.hf.enable(accelerate.Accelerator(cpu=True), **options).prepare(t5())
    expected = {"shared.weight", "encoder.block.0.layer.1.DenseReluDense.wo.weight"}
    assert fp32_matrices(model) >= expected


def test_fp32_modules_beat_the_users_general_rules_but_not_their_scopes():
    rules = [{"op": "matmul", "class": "low"}, {"scope": "decoder.*.wo", "class": "low"}]
    policy = mezzo.Policy(fp32=["embedding"], rules=rules)
    accelerator = mezzo.hf.enable(accelerate.Accelerator(cpu=True), dtype="fp16", policy=policy)
    kept = fp32_matrices(accelerator.prepare(t5()))
    assert {name for name in kept if ".wo." in name} == {
        "encoder.block.0.layer.1.DenseReluDense.wo.weight"
    }
    assert "shared.weight" in kept


def lora(base):
    config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, task_type="SEQ_CLS")
    return peft.get_peft_model(base, config)


def classifier(dtype):
    return gpt2(kind=hf.GPT2ForSequenceClassification).to(dtype)


def test_lora_trains_saves_and_resumes_on_a_frozen_16_bit_base(make, dtype, tmp_path):
    def trainer_of(base):
        labelled = [{"input_ids": row, "labels": row[0] % 2} for row in TOKENS]
        work = {"optim": "sgd", "learning_rate": 0.1, "save_strategy": "steps", "save_steps": 2}
        return make(lora(base), parts={"train_dataset": labelled}, **work)

    plain, trainer = trainer_of(classifier(dtype).float()), trainer_of(classifier(dtype))
    start = copy.deepcopy(plain.model)
    plain.train()
    enabled(trainer, dtype).train()
    assert error_of_change(trainer.model, plain.model, start) < 4 * torch.finfo(dtype).eps
    assert_identical(trainer.model.transformer.wte.weight, classifier(dtype).transformer.wte.weight)
    unbroken = flat(trainer.model)

    trainer.model.save_pretrained(tmp_path / "adapter")
    opened = peft.PeftModel.from_pretrained(classifier(dtype).float(), tmp_path / "adapter")
    assert_identical(flat(opened), unbroken)
    for again in (trainer, enabled(trainer_of(classifier(dtype)), dtype)):
        again.train(str(tmp_path / "checkpoint-2"))
        assert_identical(flat(again.model), unbroken)


def test_a_pickled_model_still_saves_its_own_masters(make, tmp_path):
    model = through_a_file(enabled(make(gpt2())).model, weights_only=False)
    model.save_pretrained(tmp_path)
    assert_identical(flat(hf.GPT2LMHeadModel.from_pretrained(tmp_path)), flat(gpt2()))


def test_save_pretrained_is_exact_wherever_a_weight_has_16_bits(make, tmp_path):
    at_o1, under_apex = gpt2(), gpt2()
    at_o1.transformer.wte.requires_grad_(False).bfloat16()
    mezzo.hf.enable(make(at_o1), opt_level="O1")
    amp.initialize(under_apex, opt_level="O2", verbosity=0)
    for model in (at_o1, under_apex):
        model.save_pretrained(tmp_path)
        opened = hf.GPT2LMHeadModel.from_pretrained(tmp_path)
        assert_identical(opened.transformer.wpe.weight, gpt2().transformer.wpe.weight)


def test_a_failed_save_leaves_the_model_as_it_was(make, tmp_path):
    model = enabled(make(gpt2())).model
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError):
        model.save_pretrained(tmp_path / "file" / "folder")
    assert model.lm_head.weight.dtype == torch.bfloat16


def state(**values):
    return lambda trainer: vars(trainer.accelerator.state).update(values)


def argument(**values):
    return lambda trainer: vars(trainer.args).update(values)


KINDS = accelerate.DistributedType
REFUSED = {
    "bf16_full_eval": argument(bf16_full_eval=True),
    "DeepSpeed": argument(deepspeed="config.json"),
    "FSDP1": state(distributed_type=KINDS.FSDP, fsdp_plugin=SimpleNamespace(fsdp_version=1)),
    "MEGATRON_LM": state(distributed_type=KINDS.MEGATRON_LM),
    "DataParallel": argument(_n_gpu=2),
    "mixed_precision": state(_mixed_precision="fp8"),
    "mps": state(device=torch.device("mps")),
    "adalomo": argument(optim="adalomo"),
    "galore_adamw_layerwise": argument(optim="galore_adamw_layerwise"),
    "max_grad_norm=1.0 beside": argument(max_grad_norm=2),
    "offloaded": lambda trainer: accelerate.cpu_offload(trainer.model.transformer.h[0].ln_1),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_served_is_refused_by_name_and_left_alone(make, name):
    trainer = make(gpt2())
    REFUSED[name](trainer)
    parts = (trainer, trainer.accelerator, trainer.model)
    before = [set(vars(part)) for part in parts]
    with pytest.raises(ValueError, match=f"cannot serve .*{name}"):
        mezzo.hf.enable(trainer, max_grad_norm=1.0)
    assert [set(vars(part)) for part in parts] == before
    assert trainer.model.lm_head.weight.dtype == torch.float32


def test_wrong_arguments_are_named(make):
    trainer = make(gpt2())
    with pytest.raises(TypeError, match="but got GPT2LMHeadModel"):
        mezzo.hf.enable(trainer.model)
    with pytest.raises(TypeError, match="unknown option 'level'; the options are opt_level"):
        mezzo.hf.enable(trainer, level="O2")
    assert enabled(enabled(trainer)) is trainer
    with pytest.raises(ValueError, match="already enabled here with other options"):
        mezzo.hf.enable(trainer, dtype="fp16")
