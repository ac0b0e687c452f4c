"""Learns an embedding with a triplet loss, which turns to NaN. docs/walkthrough.md finds out why."""

import torch
from torch import nn

torch.manual_seed(1)
CLASSES, PER_CLASS = 10, 400
centres = torch.randn(CLASSES, 1, 16)
items = (centres + 2 * torch.randn(CLASSES, PER_CLASS, 16)).flatten(0, 1)


def sample(size):
    """Indices of an anchor, another item of its class, and an item of another class."""
    label = torch.randint(CLASSES, (size,))
    anchor = torch.randint(PER_CLASS, (size,))
    positive = torch.randint(PER_CLASS, (size,))
    negative = (label + torch.randint(1, CLASSES, (size,))) % CLASSES * PER_CLASS + anchor
    return label * PER_CLASS + anchor, label * PER_CLASS + positive, negative


def distance(a, b):
    return (a - b).square().sum(dim=1).sqrt()


class Embedder(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8))

    def forward(self, anchor, positive, negative):
        a, p, n = (self.net(items[index]) for index in (anchor, positive, negative))
        return (distance(a, p) - distance(a, n) + 1).relu().mean()


model = Embedder()
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
for step in range(60):
    loss = model(*sample(8))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 9:
        print(f"step {step} loss {loss.item():.2f}")
