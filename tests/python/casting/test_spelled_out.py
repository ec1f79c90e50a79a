"""What transformers spells out runs as one op. The oracle is its own code in fp32."""

import copy
import importlib

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.profiler import profile
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

import mezzo
from toys import assert_identical, relative_error, through_a_file

FUSED = {
    "activations.NewGELUActivation": "aten::gelu",
    "activations.FastGELUActivation": "aten::gelu",
    "models.llama.modeling_llama.LlamaRMSNorm": "aten::rms_norm",
    "models.t5.modeling_t5.T5LayerNorm": "aten::rms_norm",
    "models.gemma.modeling_gemma.GemmaRMSNorm": "aten::rms_norm",
}
# Their names promise the same, but they compute something else.
OTHERS = ["activations.QuickGELUActivation", "models.cohere.modeling_cohere.CohereLayerNorm"]


def layer_of(path):
    module, _, name = path.rpartition(".")
    kind = getattr(importlib.import_module(f"transformers.{module}"), name)
    layer = kind() if "GELU" in name else kind(48, eps=0.1)
    for weight in layer.parameters():
        weight.data = torch.randn(48).bfloat16().float()
    return layer


def run(layer, x):
    with profile(acc_events=True) as events:
        y = layer(x)
    slopes = torch.linspace(-1, 2, y.numel()).view_as(y).bfloat16().to(y)
    results = [y, *torch.autograd.grad(y, [x, *layer.parameters()], slopes)]
    return results, {event.name for event in events.events()}


@pytest.mark.parametrize("path", [*FUSED, *OTHERS])
def test_a_layer_runs_as_the_op_that_it_computes(path, dtype):
    plain, x = layer_of(path), (torch.randn(3, 5, 48) + 1).to(dtype).requires_grad_()
    layer = mezzo.initialize(copy.deepcopy(plain), dtype=dtype, output_dtype=None)
    for each in (layer, through_a_file(layer, weights_only=False)):
        actual, ops = run(each, x)
        assert ops & set(FUSED.values()) == ({FUSED[path]} if path in FUSED else set())
        assert actual[0].dtype == dtype
        for ours, theirs in zip(actual, run(plain, x.float())[0], strict=True):
            assert relative_error(ours, theirs) < torch.finfo(dtype).eps / (1 + (path in FUSED))


def test_a_forward_that_is_replaced_later_runs(monkeypatch):
    layer = mezzo.initialize(layer_of("models.llama.modeling_llama.LlamaRMSNorm"))
    monkeypatch.setattr(type(layer), "forward", lambda self, x: x * 2)
    assert_identical(layer(torch.ones(48).bfloat16()), torch.full((48,), 2.0))


def test_someone_elses_class_is_never_run_on_trial():
    calls = []

    class OwnGELU(hf.activations.NewGELUActivation):
        def forward(self, x):
            calls.append(x)
            return super().forward(x)

    mezzo.initialize(OwnGELU())(torch.ones(3).bfloat16())
    assert len(calls) == 1


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes))


@pytest.mark.parametrize("op_class", ["fp32", "follow"])
def test_the_causal_loss_skips_its_copy_only_where_that_changes_nothing(op_class, dtype):
    policy, tokens = mezzo.Policy(**{op_class: ["cross_entropy"]}), torch.randint(50, (2, 9))
    model = mezzo.initialize(llama(), dtype=dtype, policy=policy, output_dtype=None)
    with profile(profile_memory=True, acc_events=True) as events:
        output = model(tokens, labels=tokens)
    expected = F.cross_entropy(output.logits[:, :-1].float().mT, tokens[:, 1:])
    torch.testing.assert_close(output.loss, expected)
    sizes = {event.cpu_memory_usage for event in events.events() if event.name == "aten::_to_copy"}
    assert (4 * output.logits.numel() in sizes) == (op_class == "follow")


def test_outside_a_pass_the_loss_is_the_very_function_that_a_trainer_looks_for():
    model = mezzo.initialize(llama())
    assert model.loss_function is LOSS_MAPPING["ForCausalLM"] is ForCausalLMLoss
