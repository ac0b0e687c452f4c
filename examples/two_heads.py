"""Learns a class and a position from the same features. The loss falls, but the positions stay wrong."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

torch.manual_seed(0)
features = torch.randn(1024, 8)
labels, positions = (features[:, 0] > 0).long(), features[:, 1] - features[:, 2]

trunk = nn.Sequential(nn.Linear(8, 32), nn.Tanh())
classify, locate = nn.Linear(32, 2), nn.Linear(32, 1)
optimizer = torch.optim.Adam(nn.ModuleList([trunk, classify, locate]).parameters(), lr=0.01)

for _ in range(1000):
    rows = torch.randint(1024, (32,))
    hidden = trunk(features[rows])
    error = locate(hidden) - positions[rows]
    loss = cross_entropy(classify(hidden), labels[rows]) + error.square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"position error: {mse_loss(locate(trunk(features)).squeeze(1), positions):.2f}")
