"""A small attention model. torch_after.py is the same program, refactored."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qk = nn.Linear(16, 16)
        self.value = nn.Linear(16, 16)
        self.drop = nn.Dropout(0.3)

    def forward(self, skip):
        x = skip / torch.sqrt(skip.pow(2).mean(-1, keepdim=True) + 1e-5)  # epsilon
        q = self.qk(x).view(4, 6, 2, 8).transpose(1, 2)  # reshape
        v = self.value(x).view(4, 6, 2, 8).transpose(1, 2)
        weights = (q @ q.transpose(2, 3) / 4).softmax(-1)  # axis
        return skip + self.drop((weights @ v).transpose(1, 2).reshape(4, 6, 16))


def main(bug=None, steps=3):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 16), Block(), nn.Linear(16, 3))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, foreach=False)
    for _ in range(steps):
        loss = nn.functional.mse_loss(model(torch.randn(4, 6, 5)), torch.randn(4, 6, 3))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(loss.item())
    model.eval()
    with torch.no_grad():
        print(model(torch.ones(4, 6, 5).cumsum(1)).mean().item())
