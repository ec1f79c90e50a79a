"""The benchmarks' models, with random weights. Each comes with a maker of batches of any scale."""

import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn


class Output(NamedTuple):
    loss: torch.Tensor | None
    logits: torch.Tensor


def _tokens(vocabulary, rows=4, length=128):
    def batch(scale):
        tokens = torch.randint(vocabulary, (int(rows * scale), length))
        return {"input_ids": tokens, "labels": tokens}

    return batch


def _images(rows, side):
    def batch(scale):
        count = int(rows * scale)
        pixels = torch.randn(count, 3, side, side)
        return {"pixel_values": pixels, "labels": torch.randint(1000, (count,))}

    return batch


def gpt2():
    model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=4, use_cache=False))
    model.loss_type = "ForCausalLM"
    return model, _tokens(model.config.vocab_size)


def bert():
    model = hf.BertForMaskedLM(hf.BertConfig(num_hidden_layers=4))
    return model, _tokens(model.config.vocab_size)


def llama():
    config = hf.LlamaConfig(
        num_hidden_layers=4,
        hidden_size=768,
        intermediate_size=2048,
        num_attention_heads=12,
        use_cache=False,
    )
    return hf.LlamaForCausalLM(config), _tokens(config.vocab_size)


def resnet18():
    config = hf.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    return hf.ResNetForImageClassification(config), _images(8, 160)


class WordModel(nn.Module):
    """The medium language model of Zaremba, Sutskever and Vinyals (2014)."""

    def __init__(self, recurrent, vocabulary=10_000, width=650):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.recurrent = recurrent(width, width, 2, dropout=0.5, batch_first=True)
        self.dropout = nn.Dropout(0.5)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, input_ids, labels=None):
        states, _ = self.recurrent(self.dropout(self.embedding(input_ids)))
        logits = self.head(self.dropout(states))
        loss = None if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return Output(loss=loss, logits=logits)


def lstm():
    return WordModel(nn.LSTM), _tokens(10_000, rows=20, length=35)


def gru():
    return WordModel(nn.GRU, 5_000, 300), _tokens(5_000, rows=7, length=101)


def t5():
    config = hf.T5Config(num_layers=3, decoder_start_token_id=0, use_cache=False)
    return hf.T5ForConditionalGeneration(config), _tokens(config.vocab_size, rows=3, length=97)


def long_llama():
    config = hf.LlamaConfig(
        vocab_size=8000,
        num_hidden_layers=2,
        hidden_size=512,
        intermediate_size=1376,
        num_attention_heads=8,
        num_key_value_heads=2,
        use_cache=False,
    )
    return hf.LlamaForCausalLM(config), _tokens(config.vocab_size, rows=1, length=2048)


def vit():
    config = hf.ViTConfig(
        num_hidden_layers=4,
        hidden_size=384,
        intermediate_size=1536,
        num_attention_heads=6,
        num_labels=1000,
    )
    return hf.ViTForImageClassification(config), _images(6, 224)


def mobilenet():
    config = hf.MobileNetV2Config(num_labels=1000)
    return hf.MobileNetV2ForImageClassification(config), _images(8, 160)


def convnext():
    config = hf.ConvNextConfig(
        hidden_sizes=[48, 96, 192, 384], depths=[2, 2, 4, 2], num_labels=1000
    )
    return hf.ConvNextForImageClassification(config), _images(8, 160)


class UNet(nn.Module):
    """Ronneberger, Fischer and Brox (2015), narrower, and with padding and batch norms."""

    def __init__(self, widths=(32, 64, 128, 256), classes=8):
        super().__init__()
        pairs = list(itertools.pairwise(widths))
        self.downs = nn.ModuleList(self._block(a, b) for a, b in [(3, widths[0]), *pairs])
        self.ups = nn.ModuleList(nn.ConvTranspose2d(b, a, 2, 2) for a, b in reversed(pairs))
        self.merges = nn.ModuleList(self._block(b, a) for a, b in reversed(pairs))
        self.head = nn.Conv2d(widths[0], classes, 1)

    @staticmethod
    def _block(inputs, outputs):
        layers = []
        for width in (inputs, outputs):
            layers += [
                nn.Conv2d(width, outputs, 3, padding=1, bias=False),
                nn.BatchNorm2d(outputs),
                nn.ReLU(inplace=True),
            ]
        return nn.Sequential(*layers)

    def forward(self, pixel_values, labels=None):
        skips = [self.downs[0](pixel_values)]
        for block in self.downs[1:]:
            skips.append(block(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for up, merge in zip(self.ups, self.merges, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        logits = self.head(x)
        return Output(
            loss=None if labels is None else F.cross_entropy(logits, labels), logits=logits
        )


def unet():
    def batch(scale):
        count = int(4 * scale)
        return {
            "pixel_values": torch.randn(count, 3, 96, 96),
            "labels": torch.randint(8, (count, 96, 96)),
        }

    return UNet(), batch


def narrow_gpt():
    config = hf.GPT2Config(
        vocab_size=1000,
        n_embd=192,
        n_layer=6,
        n_head=6,
        use_cache=False,
        bos_token_id=0,
        eos_token_id=0,
    )
    model = hf.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    return model, _tokens(config.vocab_size, rows=8)


def smollm2():
    """SmolLM2-135M's layers and vocabulary, with 8 of its 30 layers."""
    config = hf.LlamaConfig(
        vocab_size=49152,
        num_hidden_layers=8,
        hidden_size=576,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return hf.LlamaForCausalLM(config), _tokens(config.vocab_size, rows=2, length=256)


MODELS = {"GPT-2": gpt2, "BERT": bert, "Llama": llama, "ResNet-18": resnet18, "LSTM": lstm}
# To see that the gains hold for other shapes and kinds.
OTHER_MODELS = {"T5": t5, "Llama-2k": long_llama, "ViT": vit, "MobileNet": mobilenet, "GRU": gru}
OTHER_MODELS |= {"ConvNeXt": convnext, "U-Net": unet, "Narrow": narrow_gpt, "SmolLM2": smollm2}
ALL_MODELS = MODELS | OTHER_MODELS
