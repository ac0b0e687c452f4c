"""torch_before.py with everything renamed and moved, and with casts, views and logging added."""

import torch
import torch.nn.functional as F
from torch import nn


def rescale(hidden, floor):
    power = hidden.pow(2).mean(-1, keepdim=True)
    print(hidden.detach().abs().mean().item())
    shifted = power + floor  # epsilon
    return hidden / shifted.sqrt()


class Attention(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.bug = bug
        self.keys = nn.Linear(16, 16)
        self.contents = nn.Linear(16, 16)
        self.noise = nn.Dropout(0.3)

    def forward(self, residual):
        hidden = rescale(residual, 0.3 if self.bug == "epsilon" else 1e-5)
        contents = self.contents(hidden).unflatten(-1, (2, 8)).permute(0, 2, 1, 3)
        keys = self.keys(hidden).contiguous().clone()
        keys = keys.view(4, 2, 6, 8) if self.bug == "reshape" else keys.view(4, 6, 2, 8).transpose(1, 2)  # reshape
        scores = keys @ keys.mT / 4
        shares = F.softmax(scores, dim=2 if self.bug == "axis" else 3)  # axis
        mixed = (shares @ contents).transpose(1, 2).flatten(2)
        return residual + self.noise(mixed)  # eval


class Network(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.stem = nn.Linear(5, 16)
        self.attention = Attention(bug)
        self.head = nn.Linear(16, 3)

    def forward(self, batch):
        return self.head(self.attention(self.stem(batch.double().float())))


def update(network, adam):
    error = F.mse_loss(network(torch.randn(4, 6, 5)), torch.randn(4, 6, 3))
    adam.zero_grad()
    error.backward()
    print([parameter.grad.norm().item() for parameter in network.parameters()])
    adam.step()


def main(bug=None):
    torch.manual_seed(0)
    network = Network(bug)
    adam = torch.optim.AdamW(network.parameters(), 0.01, foreach=False)
    for _ in range(3):
        update(network, adam)
    if bug != "eval":
        network.eval()
    with torch.no_grad():
        print(network(torch.ones(4, 6, 5).cumsum(1)).mean().item())
