"""Real architectures, small, against themselves in fp32."""

import copy

import pytest
import torch
import transformers as hf

import mezzo
from toys import backward, prepared, relative_error, true_gradients

pytestmark = pytest.mark.usefixtures("device")

SIZES = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


def text():
    tokens = torch.randint(96, (3, 12), generator=torch.Generator().manual_seed(0), device="cpu")
    padded = torch.arange(12) < torch.tensor([[12], [7], [3]])
    tokens = tokens.to(padded.device)
    return {"input_ids": tokens, "labels": tokens, "attention_mask": padded.long()}


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, intermediate_size=64, num_key_value_heads=2))


MODELS = {
    "GPT-2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0)),
    "BERT": lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZES, intermediate_size=64)),
    "Llama": llama,
    "T5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(**SIZES, d_kv=8, d_ff=64, num_decoder_layers=2, decoder_start_token_id=0)
    ),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_loss_and_gradients_are_fp32s_with_the_same_dropout(name, opt_level, dtype, route):
    plain = MODELS[name]()
    model, optimizer = prepared(
        copy.deepcopy(plain), opt_level=opt_level, dtype=dtype, loss_scale=256
    )
    model.gradient_checkpointing_enable()
    torch.manual_seed(1)
    expected = plain(**text())
    expected.loss.backward()
    torch.manual_seed(1)
    actual = model(**text())
    backward(actual.loss, optimizer)
    eps = torch.finfo(dtype).eps
    assert actual.logits.dtype == actual["logits"].dtype == torch.float32
    assert actual.loss.item() == pytest.approx(expected.loss.item(), rel=eps)
    ours = torch.cat([gradient.flatten() for gradient in true_gradients(optimizer)])
    assert relative_error(ours, torch.cat([w.grad.flatten() for w in plain.parameters()])) < 8 * eps


def test_generate_follows_the_policy_and_keeps_its_cache_in_16_bits():
    plain = llama().eval()
    model = mezzo.initialize(copy.deepcopy(plain), dtype="fp16")
    options = {"max_new_tokens": 6, "do_sample": False, "return_dict_in_generate": True}
    prompt = text()["input_ids"][:1]
    result = model.generate(prompt, **options)
    assert result.sequences.tolist() == plain.generate(prompt, **options).sequences.tolist()
    assert result.past_key_values.layers[0].values.dtype == torch.half


def test_a_model_is_born_in_16_bits_with_its_ties_and_fp32_frequencies():
    with mezzo.model_init("bf16"):
        gpt2, rotary = MODELS["GPT-2"](), llama()
    assert gpt2.lm_head.weight is gpt2.transformer.wte.weight
    assert gpt2.lm_head.weight.float().std().item() == pytest.approx(0.02, rel=0.05)
    assert (gpt2.lm_head.weight.dtype, gpt2.transformer.ln_f.weight.dtype) == (
        torch.bfloat16,
        torch.float32,
    )
    assert rotary.model.rotary_emb.inv_freq.dtype == torch.float32
