import copy

import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(1)

x = torch.randn(640, 14)
y = (x[:, 0] - x[:, 3] > 0).long()
base = nn.Sequential(nn.Linear(14, 24), nn.ReLU(), nn.Linear(24, 2))


def fit(start, xs, ys):
    local = copy.deepcopy(start)
    opt = torch.optim.SGD(start.parameters(), lr=0.1)
    for step in range(60):
        rows = torch.randint(len(xs), (32,))
        local.zero_grad()
        F.cross_entropy(local(xs[rows]), ys[rows]).backward()
        opt.step()
    return local


tuned = fit(base, x[:512], y[:512])
tuned.eval()
with torch.no_grad():
    print("accuracy", (tuned(x[512:]).argmax(1) == y[512:]).float().mean().item())
