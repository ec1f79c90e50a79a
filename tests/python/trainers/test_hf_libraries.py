"""The libraries that build on the Trainer: TRL, bitsandbytes and sentence-transformers.

The oracle is the same trainer in fp32, without mezzo.
"""

import copy

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers as hf
import trl

import mezzo
import mezzo.hf
from benchmarks.train.trainer_loops import arguments, forget_accelerators
from toys import assert_identical
from tuning import error_of_change, flat, quick_collections  # noqa: F401

WORDS = ["<pad>", "<eos>", *"abcdefghijklmn"]
SIZES = {"vocab_size": 16, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
WORK = {"max_steps": 4, "per_device_train_batch_size": 2, "logging_steps": 1}
WORK |= {"optim": "sgd", "learning_rate": 0.05}


@pytest.fixture(autouse=True)
def _apart():
    forget_accelerators()
    yield
    forget_accelerators()


def tokenizer():
    words = tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>")
    splitter = tokenizers.Tokenizer(words)
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="<pad>", eos_token="<eos>"
    )


def text(start, stride, length=5):
    return "".join(f" {WORDS[2 + (start + stride * i) % 14]}" for i in range(length))


def table(**strides):
    rows = [{name: text(row, step) for name, step in strides.items()} for row in range(8)]
    return datasets.Dataset.from_list(rows)


def llama():
    torch.manual_seed(0)
    special = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, **special, num_attention_heads=2))


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def sft(model, folder, adapters=None, **changes):
    args = arguments(folder, trl.SFTConfig, **WORK | changes)
    parts = {"processing_class": tokenizer(), "peft_config": adapters}
    return trl.SFTTrainer(model, args, train_dataset=table(text=1), **parts)


@pytest.mark.parametrize("flags", [{}, {"fp16": True}], ids=["by default bf16", "fp16"])
def test_sft_follows_fp32_resumes_and_saves_the_masters(flags, tmp_path):
    def enabled():
        trainer = sft(llama(), tmp_path, save_strategy="steps", save_steps=2, **flags)
        return mezzo.hf.enable(trainer, loss_scale=1024)

    (plain := sft(llama(), tmp_path, bf16=False)).train()
    (trainer := enabled()).train()
    assert trainer.model.lm_head.weight.dtype == (torch.float16 if flags else torch.bfloat16)
    assert logged(trainer, "loss") == pytest.approx(logged(plain, "loss"), rel=0.003)
    assert error_of_change(trainer.model, plain.model, llama()) < (0.004 if flags else 0.03)
    opened = hf.LlamaForCausalLM.from_pretrained(tmp_path / "checkpoint-4")
    assert_identical(flat(opened), flat(trainer.model))
    (resumed := enabled()).train(str(tmp_path / "checkpoint-2"))
    assert_identical(flat(resumed.model), flat(trainer.model))


def lora():
    return peft.LoraConfig(target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")


@pytest.mark.parametrize("has_adapters", [False, True], ids=["reference model", "adapters"])
def test_dpo_starts_with_no_reward_and_follows_fp32(has_adapters, tmp_path):
    def dpo(**changes):
        model, args = llama(), arguments(tmp_path, trl.DPOConfig, beta=1, **WORK | changes)
        parts = {"peft_config": lora()} if has_adapters else {"ref_model": llama()}
        data = table(prompt=1, chosen=2, rejected=3)
        return trl.DPOTrainer(
            model, args=args, train_dataset=data, processing_class=tokenizer(), **parts
        )

    start = copy.deepcopy((plain := dpo(bf16=False)).model)
    plain.train()
    (trainer := mezzo.hf.enable(dpo())).train()
    assert logged(trainer, "rewards/chosen")[0] == 0
    assert logged(trainer, "loss") == pytest.approx(logged(plain, "loss"), abs=0.01)
    assert trained_error(trainer.model, plain.model, start) < 0.03


def trained_error(model, expected, start):
    """Frozen weights are rounded, and so are left out."""
    masters = mezzo.fp32_state_dict(model)
    names = [name for name, weight in expected.named_parameters() if weight.requires_grad]
    ours, theirs, first = (
        torch.cat([state[name].float().flatten() for name in names])
        for state in (masters, expected.state_dict(), start.state_dict())
    )
    return ((ours - theirs).norm() / (theirs - first).norm()).item()


@pytest.mark.parametrize("nested", [False, True], ids=["fp32 scales", "8-bit scales"])
def test_qlora_follows_fp32_and_resumes(nested, tmp_path):
    def qlora(compute_dtype, **changes):
        config = hf.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=nested,
            bnb_4bit_compute_dtype=compute_dtype,
        )
        base = hf.LlamaForCausalLM.from_pretrained(tmp_path / "base", quantization_config=config)
        torch.manual_seed(0)
        return sft(base, tmp_path, lora(), save_strategy="steps", save_steps=2, **changes)

    llama().save_pretrained(tmp_path / "base")
    plain = qlora(torch.float32, bf16=False)
    for weight in filter(lambda weight: weight.requires_grad, plain.model.parameters()):
        weight.data = weight.data.bfloat16().float()  # As TRL does under bf16.
    start = copy.deepcopy(plain.model)
    plain.train()
    (trainer := mezzo.hf.enable(qlora(torch.bfloat16))).train()
    assert logged(trainer, "loss") == pytest.approx(logged(plain, "loss"), rel=0.003)
    assert trained_error(trainer.model, plain.model, start) < 0.03
    (resumed := mezzo.hf.enable(qlora(torch.bfloat16))).train(str(tmp_path / "checkpoint-2"))
    assert_identical(mezzo.fp32_state_dict(resumed.model), mezzo.fp32_state_dict(trainer.model))


@pytest.mark.parametrize(
    "loss", ["MultipleNegativesRankingLoss", "CachedMultipleNegativesRankingLoss"]
)
def test_sentence_transformers_follows_fp32_resumes_and_saves_the_masters(loss, dtype, tmp_path):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import losses

    def make(**changes):
        model = st.SentenceTransformer(str(tmp_path / "base"), device="cpu", local_files_only=True)
        work = WORK | {"save_strategy": "steps", "save_steps": 2} | changes
        args = arguments(tmp_path, st.SentenceTransformerTrainingArguments, **work)
        data = table(anchor=1, positive=3)
        return st.SentenceTransformerTrainer(model, args, data, loss=getattr(losses, loss)(model))

    def enabled():
        flag = "fp16" if dtype == torch.float16 else "bf16"
        return mezzo.hf.enable(make(**{flag: True}), loss_scale=256)

    rates = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = hf.BertConfig(**SIZES, **rates, num_attention_heads=2, max_position_embeddings=16)
    for part in (hf.BertModel(config), tokenizer()):
        part.save_pretrained(tmp_path / "base")
    start = copy.deepcopy((plain := make()).model)
    plain.train()
    (trainer := enabled()).train()
    assert logged(trainer, "loss") == pytest.approx(logged(plain, "loss"), abs=0.01)
    assert error_of_change(trainer.model, plain.model, start) < 4 * torch.finfo(dtype).eps
    opened = st.SentenceTransformer(str(tmp_path / "checkpoint-4"), local_files_only=True)
    assert_identical(flat(opened), flat(trainer.model))
    (resumed := enabled()).train(str(tmp_path / "checkpoint-2"))
    assert_identical(flat(resumed.model), flat(trainer.model))
