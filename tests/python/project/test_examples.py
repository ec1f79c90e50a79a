"""The programs in examples/ run on tiny inputs, and learn."""

import re
import runpy
import sys

import numpy as np
import onnx
import pytest
import tokenizers
import torch
import torchvision
import transformers
from PIL import Image

from toys import REPOSITORY


@pytest.fixture
def run(monkeypatch, capsys):
    """Returns the numbers in the last line that an example prints."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(REPOSITORY / "examples" / name), run_name="__main__")
        last = capsys.readouterr().out.splitlines()[-1]
        return [float(number) for number in re.findall(r"\b[\d.]+\b", last)]

    return run


def test_a_language_model_is_fine_tuned(run, tmp_path):
    words = ["one", "two", "three", "four", "five"]
    (tmp_path / "text.txt").write_text(" ".join(words * 40))
    reader = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: words.index(w) for w in words}))
    reader.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=reader).save_pretrained(tmp_path / "base")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=5, num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "base")

    paths = (tmp_path / name for name in ("base", "text.txt", "tuned"))
    before, after = run("fine_tune.py", *paths, "--length=8", "--steps=20", "--rate=0.03")
    assert (before > 4, after < 1.5) == (True, True)
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert tuned(torch.tensor([[0, 1, 2, 3]])).logits.argmax(-1).tolist() == [[1, 2, 3, 4]]


def test_an_image_classifier_is_trained(run, tmp_path):
    noise = np.random.default_rng(0).integers(100, size=(2, 20, 8, 8, 3), dtype=np.uint8)
    for shade, name in enumerate(["dark", "light"]):
        (tmp_path / name).mkdir()
        for number, pixels in enumerate(noise[shade]):
            Image.fromarray(pixels + 150 * shade).save(tmp_path / name / f"{number}.png")

    weights = tmp_path / "weights.pt"
    assert (
        run("train_images.py", tmp_path, weights, "--size=8", "--epochs=14", "--batch=8")[1] == 100
    )
    model = torchvision.models.resnet18(num_classes=2).eval()
    model.load_state_dict(torch.load(weights))
    images = torch.from_numpy(noise[:, 0] + np.uint8([0, 150])[:, None, None, None]) / 255
    assert model(images.permute(0, 3, 1, 2)).argmax(1).tolist() == [0, 1]


def test_a_model_goes_from_training_to_the_plugin(run, tmp_path):
    assert run("train_to_plugin.py", tmp_path, "--steps=80")[0] > 90
    types = {weight.data_type for weight in onnx.load(tmp_path / "bf16.onnx").graph.initializer}
    assert onnx.TensorProto.BFLOAT16 in types
