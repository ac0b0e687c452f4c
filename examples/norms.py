"""Trains with a normalisation, or with a rewrite of it that should give the same numbers: norms.py old|new"""

import sys

import torch
from torch import nn


def old(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (x.var(-1, keepdim=True, correction=0) + 1e-5).sqrt()


def new(x):
    mean, variance = x.mean(-1, keepdim=True), x.var(-1, keepdim=True)
    return (x - mean) / (variance + 1e-5).sqrt()


torch.manual_seed(0)
normalise = new if sys.argv[1:] == ["new"] else old
body, head = nn.Linear(8, 16), nn.Linear(16, 1)
optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.05)
for _ in range(10):
    x = torch.randn(32, 8)
    loss = (head(normalise(body(x))) - x[:, :1]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
