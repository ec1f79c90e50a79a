"""Trains a model in bf16, exports it, converts it within a tolerance, and runs it in the plugin.

The model learns the pitch of a tone in noise.

python examples/train_to_plugin.py folder
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import mezzo

PITCHES, SAMPLES = 8, 256

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder", type=Path, help="for the two ONNX files")
parser.add_argument("--steps", type=int, default=300)
args = parser.parse_args()
args.folder.mkdir(parents=True, exist_ok=True)
plain, small = args.folder / "fp32.onnx", args.folder / "bf16.onnx"


def tones(count):
    pitches = torch.randint(PITCHES, (count,))
    angles = (pitches[:, None] + 1) / 4 * torch.arange(SAMPLES) + torch.rand(count, 1) * 7
    return (angles.sin() + torch.randn(count, SAMPLES))[:, None], pitches


# Train, with 16-bit weights and exact fp32 masters.
torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv1d(1, 32, 32, stride=4),
    nn.GELU(),
    nn.AdaptiveAvgPool1d(1),
    nn.Flatten(),
    nn.LayerNorm(32),
    nn.Linear(32, PITCHES),
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
model, optimizer = mezzo.initialize(model, optimizer, dtype="bf16")
for _ in range(args.steps):
    x, pitches = tones(32)
    with mezzo.scale_loss(F.cross_entropy(model(x), pitches), optimizer) as scaled:
        scaled.backward()
    optimizer.step()
    optimizer.zero_grad()

# Export the masters, as a file that any runtime can load.
x, _ = tones(64)
inputs = {"input_names": ["x"], "dynamic_shapes": ({0: "batch"},)}
mezzo.export(model, x, plain, casts=False, opset_version=22, **inputs)

# Convert it. Where bf16 would cost more than 2% on this data, nodes stay in fp32.
mezzo.onnx.convert_file(plain, small, "bf16", data={"x": x}, tolerance=0.02)

# Run it on tones that it has not heard.
x, pitches = tones(500)
(scores,) = mezzo.onnx.session(small).run(None, {"x": x.numpy()})
print(f"{(scores.argmax(1) == pitches.numpy()).mean():.0%} of the pitches are right in bf16")
