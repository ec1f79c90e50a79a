"""The benchmarks' models, from transformers with random weights, each with one batch."""

import torch
import transformers as hf


def _text(model):
    tokens = torch.randint(model.config.vocab_size, (4, 128))
    return model, {"input_ids": tokens, "labels": tokens}


def gpt2():
    model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=4, use_cache=False))
    model.loss_type = "ForCausalLM"
    return _text(model)


def bert():
    return _text(hf.BertForMaskedLM(hf.BertConfig(num_hidden_layers=4)))


def llama():
    config = hf.LlamaConfig(
        num_hidden_layers=4,
        hidden_size=768,
        intermediate_size=2048,
        num_attention_heads=12,
        use_cache=False,
    )
    return _text(hf.LlamaForCausalLM(config))


def resnet18():
    config = hf.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    batch = {"pixel_values": torch.randn(8, 3, 160, 160), "labels": torch.randint(1000, (8,))}
    return hf.ResNetForImageClassification(config), batch


MODELS = {"GPT-2": gpt2, "BERT": bert, "Llama": llama, "ResNet-18": resnet18}
