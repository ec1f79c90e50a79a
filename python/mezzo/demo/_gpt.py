"""A byte-level GPT, and its text."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

CONTEXT = 128
BATCH = 8
SHORTEST_TEXT = 20 * CONTEXT


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.attention_norm(x)).view(*x.shape[:2], 3 * self.heads, -1)
        query, key, value = qkv.transpose(1, 2).chunk(3, dim=1)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x.add(self.mlp(x))


class Gpt(nn.Module):
    """Returns the loss of predicting each byte from those before it."""

    def __init__(self, width: int = 192, layers: int = 3, heads: int = 3) -> None:
        super().__init__()
        self.bytes = nn.Embedding(256, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 256)
        for table in (self.bytes, self.positions):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        inputs, targets = windows[:, :-1], windows[:, 1:]
        x = self.bytes(inputs) + self.positions(torch.arange(inputs.shape[1]))
        logits = self.head(self.norm(self.blocks(x)))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def read_text(path: Path | None) -> bytes:
    """The file, or without one the language reference that Python ships for `help()`."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(dict.fromkeys(topics.values())).encode()
    text = path.read_bytes()
    if len(text) < SHORTEST_TEXT:
        raise ValueError(f"{path} has {len(text)} bytes; give a text of {SHORTEST_TEXT} or more")
    return text


class Corpus:
    """Nine tenths of a text to train on, and the rest held out."""

    def __init__(self, text: bytes) -> None:
        data = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        cut = len(data) * 9 // 10
        self._training = data[:cut].unfold(0, CONTEXT + 1, 1)
        self._held_out = data[cut:].unfold(0, CONTEXT + 1, CONTEXT)

    def batch(self, generator: torch.Generator) -> torch.Tensor:
        starts = torch.randint(len(self._training), (BATCH,), generator=generator)
        return self._training[starts].long()

    def held_out(self, most: int = 16 * BATCH) -> tuple[torch.Tensor, ...]:
        stride = max(1, len(self._held_out) // most)
        return torch.split(self._held_out[::stride][:most].long(), BATCH)
