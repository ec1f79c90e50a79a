"""Writes a model into a new folder with the tool that its users make it with, and adds samples."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import transformers as hf
from onnxruntime.transformers.optimizer import optimize_model

from benchmarks.convert import onnx_models
from benchmarks.convert.onnx_inputs import SHORT_SENTENCES
from benchmarks.convert.onnx_packages import venv_python

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# optimum's exporter does not work with the environment's transformers.
OPTIMUM_DEPENDENCIES = ["optimum~=2.1.0", "transformers~=4.57.0"]


def minilm_fused(destination):
    """MiniLM with ONNX Runtime's own `com.microsoft` ops."""
    plain = onnx_models.folder("minilm")
    # Level 0 leaves out the runtime's own passes, whose result depends on the CPU.
    fused = optimize_model(str(plain / "model.onnx"), "bert", 12, 384, opt_level=0)
    print(fused.get_fused_operator_statistics())
    samples = [np.load(path) for path in sorted((plain / "data").iterdir())]
    with onnx_models.new_folder(destination, samples) as path:
        fused.save_model_to_file(str(path))


def _prompts(repository):
    """The first feed of a conversation about each sentence, whose cache is still empty."""
    tokenizer = hf.AutoTokenizer.from_pretrained(repository)
    config = hf.AutoConfig.from_pretrained(repository)
    empty = np.zeros((1, config.num_key_value_heads, 0, config.head_dim), np.float32)
    layers = range(config.num_hidden_layers)
    cache = {f"past_key_values.{i}.{kind}": empty for i in layers for kind in ("key", "value")}
    for sentence in SHORT_SENTENCES:
        turn = [{"role": "user", "content": f"Explain: {sentence}"}]
        feed = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="np")
        yield {**feed, "position_ids": feed["attention_mask"].cumsum(1) - 1, **cache}


def smollm2_decoder(destination):
    """SmolLM2 with its cache of keys and values.

    optimum warns that it differs from torch, because its limit of 1e-5 is within fp32's rounding.
    """
    python = venv_python("optimum-onnx", "0.1.0", OPTIMUM_DEPENDENCIES)
    export = [python, "-m", "optimum.exporters.onnx", "--task", "text-generation-with-past"]
    with (
        onnx_models.new_folder(destination, list(_prompts(SMOLLM2))) as path,
        tempfile.TemporaryDirectory() as exported,
    ):
        subprocess.run([*export, "--model", SMOLLM2, exported], check=True)
        for file in Path(exported).glob("model.onnx*"):
            shutil.move(file, path.parent)


RECIPES = {"minilm-fused": minilm_fused, "smollm2-decoder": smollm2_decoder}

if __name__ == "__main__":
    RECIPES[sys.argv[1]](Path(sys.argv[2]))
