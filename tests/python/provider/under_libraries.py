"""The lines of docs/deployment.md, with the real libraries. It writes to the current folder."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from optimum.onnxruntime import ORTModelForFeatureExtraction
from sentence_transformers import SentenceTransformer

import mezzo

PROVIDER = "MezzoExecutionProvider"
TEXTS = ["A cat sits on the mat.", "Half the bits are enough for most of the arithmetic."]


def require_close(expected, actual):
    assert 1e-4 < np.linalg.norm(expected - actual) / np.linalg.norm(expected) < 0.02


original = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", backend="onnx")
original.save_pretrained("minilm")
program = Path(sys.base_prefix, "bin", "mezzo")
subprocess.run([program, "convert", "minilm", "-o", "minilm-bf16", "--dtype", "bf16"], check=True)
for folder, copy in [("minilm-bf16", "saved"), ("saved", "saved-again")]:
    with mezzo.onnx.plugin():
        model = SentenceTransformer(folder, backend="onnx")
    assert model[0].auto_model.provider == PROVIDER
    require_close(original.encode(TEXTS), model.encode(TEXTS))
    model.save_pretrained(copy)

tokens = original.tokenizer(TEXTS, padding=True, return_tensors="np")
expected = original[0].auto_model(**tokens).last_hidden_state
for folder, copy in [("minilm-bf16", "optimum"), ("optimum", "optimum-again")]:
    with mezzo.onnx.plugin():
        model = ORTModelForFeatureExtraction.from_pretrained(folder)
    assert model.provider == PROVIDER
    require_close(expected, model(**tokens).last_hidden_state)
    model.save_pretrained(copy)
