"""The real models in torch, each with its samples and the way to export it."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import transformers as hf
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from benchmarks.convert.onnx_inputs import crops, documentation, sentence_batches

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BATCH = {0: "batch"}
TOKENS = {0: "batch", 1: "sequence"}
BERT_INPUTS = dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], TOKENS)


@dataclass
class Recipe:
    model: torch.nn.Module
    run: Callable  # From the model and a sample to a tuple of outputs.
    samples: list  # The first is traced, so none of its open axes may have size 1.
    axes: dict  # The open axes of each input...
    outputs: dict  # ...and of each output.
    exporter: str = "torchscript"
    published: str | None = None  # A file to take in place of an export.


def _fields(*names, **options):
    def run(model, sample):
        output = model(**sample, **options)
        return tuple(output[name] for name in names)

    return run


def _tokenized(repository, batches, **options):
    tokenizer = hf.AutoTokenizer.from_pretrained(repository, **options)
    return [dict(tokenizer(batch, padding=True, return_tensors="pt")) for batch in batches]


def _encoder(repository, outputs, **options):
    model = hf.AutoModel.from_pretrained(repository)
    samples = _tokenized(repository, sentence_batches())
    return Recipe(model, _fields(*outputs), samples, BERT_INPUTS, outputs, **options)


def minilm():
    published = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    outputs = {"last_hidden_state": TOKENS}
    return _encoder(MINILM, outputs, published=published)


def bert():
    outputs = {"last_hidden_state": TOKENS, "pooler_output": BATCH}
    return _encoder("google-bert/bert-base-uncased", outputs)


def sst2():
    model = hf.AutoModelForSequenceClassification.from_pretrained(SST2)
    samples = _tokenized(SST2, sentence_batches())
    axes = dict.fromkeys(["input_ids", "attention_mask"], TOKENS)
    samples = [{name: sample[name] for name in axes} for sample in samples]
    return Recipe(model, _fields("logits"), samples, axes, {"logits": BATCH})


def resnet50():
    model = hf.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    samples = [{"pixel_values": crop} for crop in crops(224, 224)]
    samples[0] = {"pixel_values": _with_mirror_image(samples[0]["pixel_values"])}
    return Recipe(model, _fields("logits"), samples, {"pixel_values": BATCH}, {"logits": BATCH})


def _with_mirror_image(pixels):
    return torch.cat([pixels, pixels.flip(-1)])


def _without_timm(key):
    """The name that a weight of timm's ResNet has in transformers' own."""
    prefix, backbone, key = key.rpartition("backbone.conv_encoder.model.")
    if not backbone:
        return key
    for pattern, replacement in [
        (r"^conv1", "embedder.embedder.convolution"),
        (r"^bn1", "embedder.embedder.normalization"),
        (r"^layer(\d)", lambda found: f"encoder.stages.{int(found[1]) - 1}.layers"),
        (r"conv(\d)", lambda found: f"layer.{int(found[1]) - 1}.convolution"),
        (r"bn(\d)", lambda found: f"layer.{int(found[1]) - 1}.normalization"),
        (r"downsample\.0", "shortcut.convolution"),
        (r"downsample\.1", "shortcut.normalization"),
    ]:
        key = re.sub(pattern, replacement, key)
    return f"{prefix}backbone.model.{key}"


def detr():
    # The checkpoint asks for timm, whose torchvision would replace the installed torch.
    repository = "facebook/detr-resnet-50"
    settings, _ = hf.DetrConfig.get_config_dict(repository)
    settings["backbone_config"] = hf.ResNetConfig(out_features=["stage4"])
    weights = load_file(hf_hub_download(repository, "model.safetensors"))
    model, loading = hf.DetrForObjectDetection.from_pretrained(
        None,
        config=hf.DetrConfig(**settings),
        state_dict={_without_timm(key): value for key, value in weights.items()},
        output_loading_info=True,
    )
    assert not loading["missing_keys"], loading
    samples = []
    for i, pixels in enumerate(crops(320, 384)):
        pixels = pixels if i else _with_mirror_image(pixels)
        mask = torch.ones_like(pixels[:, 0], dtype=torch.int64)
        if i % 4 == 0:  # Padding, as for a narrower image in a batch.
            pixels[-1, ..., 320:] = mask[-1, ..., 320:] = 0
        samples.append({"pixel_values": pixels, "pixel_mask": mask})
    axes = {"pixel_values": BATCH, "pixel_mask": BATCH}
    outputs = {"logits": BATCH, "pred_boxes": BATCH}
    return Recipe(model, _fields(*outputs), samples, axes, outputs, "dynamo")


def _flat(cache, prefix):
    return {
        f"{prefix}.{i}.{kind}": tensor
        for i, layer in enumerate(cache.layers)
        for kind, tensor in [("key", layer.keys), ("value", layer.values)]
    }


def _run_gpt2(model, sample):
    cache = hf.DynamicCache()
    for i in range(model.config.n_layer):
        cache.update(sample[f"past_key_values.{i}.key"], sample[f"past_key_values.{i}.value"], i)
    tokens = {name: value for name, value in sample.items() if "." not in name}
    output = model(**tokens, past_key_values=cache, use_cache=True)
    return output.logits, *_flat(output.past_key_values, "present").values()


def gpt2():
    repository = "openai-community/gpt2"
    model = hf.GPT2LMHeadModel.from_pretrained(repository)
    options = {"pad_token": "<|endoftext|>", "padding_side": "left"}
    samples = _tokenized(repository, sentence_batches(), **options)
    for i, sample in enumerate(samples):
        mask = sample["attention_mask"]
        sample["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
        # Odd samples are one step of decoding; the rest take half a sentence at once.
        new = 1 if i % 2 else mask.sum(1).min() // 2
        cache = model(**{name: value[:, :-new] for name, value in sample.items()}).past_key_values
        for name in ["input_ids", "position_ids"]:
            sample[name] = sample[name][:, -new:].contiguous()
        sample |= _flat(cache, "past_key_values")
    axes = {"input_ids": TOKENS, "attention_mask": BATCH | {1: "total"}, "position_ids": TOKENS}
    axes |= dict.fromkeys(_flat(cache, "past_key_values"), BATCH | {2: "past"})
    outputs = {"logits": TOKENS} | dict.fromkeys(_flat(cache, "present"), BATCH | {2: "total"})
    return Recipe(model, _run_gpt2, samples, axes, outputs, "dynamo")


def flan_t5():
    """The encoder reads the first half of a sentence, and the decoder is fed the second."""
    repository = "google/flan-t5-small"
    model = hf.T5ForConditionalGeneration.from_pretrained(repository)
    starts, ends = [], []
    for batch in sentence_batches():
        sentences = [sentence.split() for sentence in batch]
        starts.append(["Continue: " + " ".join(words[: len(words) // 2]) for words in sentences])
        ends.append([" ".join(words[len(words) // 2 :]) for words in sentences])
    samples = _tokenized(repository, starts)
    for sample, end in zip(samples, _tokenized(repository, ends), strict=True):
        sample["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(end["input_ids"])
    target = BATCH | {1: "target"}
    axes = {"input_ids": TOKENS, "attention_mask": TOKENS, "decoder_input_ids": target}
    run = _fields("logits", use_cache=False)
    return Recipe(model, run, samples, axes, {"logits": target}, "dynamo")


def _run_lstm(model, sample):
    embedding, layers, head = model
    return (head(layers(embedding(sample["input_ids"]))[0]),)


def _bytes(text):
    return torch.tensor(list(text.encode()))


@torch.enable_grad()
def lstm():
    """A language model of bytes, trained here on the documentation."""
    torch.manual_seed(0)
    layers = torch.nn.LSTM(64, 256, num_layers=2, batch_first=True)
    model = torch.nn.ModuleList([torch.nn.Embedding(256, 64), layers, torch.nn.Linear(256, 256)])
    windows = _bytes(documentation()).unfold(0, 65, 1)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for _ in range(400):
        batch = windows[torch.randint(len(windows), (16,))]
        (logits,) = _run_lstm(model, {"input_ids": batch[:, :-1]})
        loss = F.cross_entropy(logits.mT, batch[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"lstm: trained to a loss of {loss.item():.2f}")
    batches = [[_bytes(sentence) for sentence in batch] for batch in sentence_batches()]
    pad = torch.nn.utils.rnn.pad_sequence
    samples = [{"input_ids": pad(batch, batch_first=True, padding_value=32)} for batch in batches]
    return Recipe(model, _run_lstm, samples, {"input_ids": TOKENS}, {"logits": TOKENS})


RECIPES = {
    "minilm": minilm,
    "bert": bert,
    "sst2": sst2,
    "resnet50": resnet50,
    "detr": detr,
    "gpt2": gpt2,
    "flan-t5": flan_t5,
    "lstm": lstm,
}
