"""Text encoders and language models."""

import torch
import torch.nn.functional as F
import transformers as hf
from huggingface_hub import hf_hub_download

from benchmarks.convert.onnx_inputs import SHORT_SENTENCES, documentation, sentence_batches
from benchmarks.convert.onnx_recipes import BATCH, MINILM, SST2, Recipe, fields, train

TOKENS = {0: "batch", 1: "sequence"}
BERT_INPUTS = dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], TOKENS)


def _tokenized(repository, batches, **options):
    tokenizer = hf.AutoTokenizer.from_pretrained(repository, **options)
    return [dict(tokenizer(batch, padding=True, return_tensors="pt")) for batch in batches]


def _encoder(repository, outputs, **options):
    model = hf.AutoModel.from_pretrained(repository)
    samples = _tokenized(repository, sentence_batches())
    return Recipe(model, fields(*outputs), samples, BERT_INPUTS, outputs, **options)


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
    return Recipe(model, fields("logits"), samples, axes, {"logits": BATCH})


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


def smollm2():
    """The logits of a whole prompt, with no cache."""
    repository = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = hf.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    turn = "<|im_start|>user\nExplain: {}<|im_end|>\n<|im_start|>assistant\n"
    samples = _tokenized(repository, [[turn.format(sentence)] for sentence in SHORT_SENTENCES])
    sequence = {1: "sequence"}
    axes = dict.fromkeys(["input_ids", "attention_mask"], sequence)
    run = fields("logits", use_cache=False)
    return Recipe(model, run, samples, axes, {"logits": sequence}, "dynamo")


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
    run = fields("logits", use_cache=False)
    return Recipe(model, run, samples, axes, {"logits": target}, "dynamo")


def _run_lstm(model, sample):
    embedding, layers, head = model
    return (head(layers(embedding(sample["input_ids"]))[0]),)


def _bytes(text):
    return torch.tensor(list(text.encode()))


def lstm():
    """A language model of bytes, trained here on the documentation."""
    torch.manual_seed(0)
    layers = torch.nn.LSTM(64, 256, num_layers=2, batch_first=True)
    model = torch.nn.ModuleList([torch.nn.Embedding(256, 64), layers, torch.nn.Linear(256, 256)])
    windows = _bytes(documentation()).unfold(0, 65, 1)

    def loss():
        batch = windows[torch.randint(len(windows), (16,))]
        (logits,) = _run_lstm(model, {"input_ids": batch[:, :-1]})
        return F.cross_entropy(logits.mT, batch[:, 1:])

    train(model, loss, steps=400, learning_rate=5e-3)
    batches = [[_bytes(sentence) for sentence in batch] for batch in sentence_batches()]
    pad = torch.nn.utils.rnn.pad_sequence
    samples = [{"input_ids": pad(batch, batch_first=True, padding_value=32)} for batch in batches]
    return Recipe(model, _run_lstm, samples, {"input_ids": TOKENS}, {"logits": TOKENS})
