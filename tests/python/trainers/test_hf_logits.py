"""A Trainer's passes without whole logits. The oracle is the same Trainer in fp32."""

import copy

import peft
import pytest
import torch
import transformers as hf
from torch.profiler import profile
from transformers.loss.loss_utils import ForCausalLMLoss

import mezzo
import mezzo.hf
from benchmarks.train.trainer_loops import arguments, forget_accelerators
from toys import relative_error
from tuning import error_of_change, quick_collections  # noqa: F401

WORDS, LENGTH, BATCH = 1009, 100, 6
SMALL = {"vocab_size": WORDS, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def llama(**changes):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, **changes))


def adapted():
    config = peft.LoraConfig(
        target_modules=["v_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(llama(), config)


def bert():
    config = hf.BertConfig(**SMALL, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    return hf.BertForMaskedLM(config)


def capping():
    config = hf.Gemma2Config(
        **SMALL, num_key_value_heads=2, head_dim=8, final_logit_softcapping=0.1
    )
    return hf.Gemma2ForCausalLM(config)


@pytest.fixture
def make(tmp_path):
    def make(model, kind=hf.Trainer, **changes):
        tokens = torch.randint(3, WORDS, (12, LENGTH), generator=torch.Generator().manual_seed(0))
        data = [{"input_ids": row, "labels": row.masked_fill(row < 200, -100)} for row in tokens]
        work = {"max_steps": 1, "per_device_train_batch_size": BATCH, "logging_steps": 1}
        work |= {"optim": "sgd", "learning_rate": 1, "gradient_accumulation_steps": 2} | changes
        forget_accelerators()
        return kind(model, arguments(tmp_path, **work), train_dataset=data, eval_dataset=data[:2])

    yield make
    forget_accelerators()


def makes_whole_logits(trainer):
    with profile(profile_memory=True, acc_events=True) as events:
        trainer.train()
    sizes = [event.cpu_memory_usage for event in events.events() if "aten::empty" in event.name]
    return max(sizes) >= 2 * WORDS * LENGTH * BATCH * 0.75


def assert_trains_as_fp32(make, model, dtype, kind=hf.Trainer, **changes):
    """Returns whether it has made whole logits."""
    model.to(dtype).float()  # So that rounding does not change the frozen weights.
    plain = make(copy.deepcopy(model), kind, **changes)
    start = copy.deepcopy(model)
    plain.train()
    trainer = mezzo.hf.enable(make(model, kind, **changes), dtype=dtype, loss_scale=256)
    is_whole = makes_whole_logits(trainer)
    losses = [each.state.log_history[0]["loss"] for each in (trainer, plain)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert error_of_change(model, plain.model, start) < 2 * torch.finfo(dtype).eps
    return is_whole


@pytest.mark.parametrize(
    "build",
    [llama, lambda: llama(tie_word_embeddings=True), adapted, bert],
    ids=["llama", "tied", "LoRA", "BERT"],
)
def test_a_step_makes_no_whole_logits(make, build, dtype):
    assert not assert_trains_as_fp32(make, build(), dtype)


class Reading(hf.Trainer):
    def compute_loss(self, model, inputs, **_):
        outputs = model(**inputs)
        return outputs.loss + outputs.logits.square().mean()


class Halve(torch.autograd.Function):
    forward = backward = staticmethod(lambda _, x: x / 2)


def halving_loss(logits, *args, **kwargs):
    return ForCausalLMLoss(Halve.apply(logits), *args, **kwargs)


@pytest.mark.parametrize("reader", ["the model", "a subclass", "the smoother", "its loss"])
def test_whoever_reads_the_logits_gets_them(make, reader):
    model = capping() if reader == "the model" else llama()
    if reader == "its loss":
        model.loss_function = halving_loss
    kind = Reading if reader == "a subclass" else hf.Trainer
    smoothing = 0.1 * (reader == "the smoother")
    assert assert_trains_as_fp32(
        make, model, torch.bfloat16, kind, label_smoothing_factor=smoothing
    )


@pytest.mark.parametrize("place", ["cls.predictions.decoder", "cls", "everywhere"])
def test_a_hook_gets_real_logits(make, place):
    model, seen = bert(), set()
    register = torch.nn.modules.module.register_module_forward_hook
    if place != "everywhere":
        register = model.get_submodule(place).register_forward_hook
    with register(lambda _, __, output: seen.add(type(output))):
        mezzo.hf.enable(make(model)).train()
    assert {kind for kind in seen if issubclass(kind, torch.Tensor)} == {torch.Tensor}


def test_after_training_the_model_and_predict_return_logits(make):
    trainer = mezzo.hf.enable(make(llama()))
    trainer.train()
    predicted = torch.from_numpy(trainer.predict(trainer.eval_dataset).predictions)
    logits = trainer.model(torch.stack([each["input_ids"] for each in trainer.eval_dataset])).logits
    assert type(logits) is torch.Tensor
    assert relative_error(predicted, logits) < 1e-3
