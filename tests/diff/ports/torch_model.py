"""The original of the ports. Its attention is fused, or spelt out. Comments mark the lines that slips depart from."""

import torch
import torch.nn.functional as F
from torch import nn
from weights import CHECKPOINT, DEPTH, HEADS, LAYERS, LENGTH, TOKENS, WIDTH, WORDS


class Block(nn.Module):
    def __init__(self, is_fused):
        super().__init__()
        self.is_fused = is_fused
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def attend(self, q, k, v):
        if self.is_fused:
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)  # fused: scale mask axis
        scores = q @ k.transpose(-1, -2) / DEPTH**0.5  # spelt: scale
        scores = scores.masked_fill(torch.ones(LENGTH, LENGTH).triu(1).bool(), -torch.inf)  # spelt: mask
        return scores.softmax(-1) @ v  # spelt: axis

    def forward(self, x):
        h = self.norm1(x)  # epsilon variance
        q, k, v = self.query(h), self.key(h), self.value(h)  # swapped
        q, k, v = (each.unflatten(-1, (HEADS, DEPTH)).transpose(1, 2) for each in (q, k, v))  # heads
        mixed = self.attend(q, k, v).transpose(1, 2).flatten(2)
        x = x + self.out(mixed)  # transposed
        h = self.up(self.norm2(x))  # bias
        h = F.gelu(h)  # gelu activation
        return x + self.down(h)  # residual


class Transformer(nn.Module):
    def __init__(self, is_fused):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(*(Block(is_fused) for _ in range(LAYERS)))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)

    def forward(self, tokens):
        return self.head(self.blocks(self.words(tokens) + self.places(torch.arange(LENGTH))))


def main(variant):
    model = Transformer(variant == "fused").eval()
    model.load_state_dict({name: torch.from_numpy(value) for name, value in CHECKPOINT.items()})
    with torch.no_grad():
        return model(torch.from_numpy(TOKENS).long()).numpy()
