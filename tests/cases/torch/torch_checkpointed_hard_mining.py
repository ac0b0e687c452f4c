import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(134)
net = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 4))
opt = torch.optim.Adam(net.parameters(), lr=1e-2)
labels = torch.arange(12) % 3
same = labels[:, None] == labels


def margins(z):
    squared = (z[:, None] - z).square().sum(-1)
    positive = squared.masked_fill(~same, float("-inf")).amax(1)
    negative = squared.masked_fill(same, float("inf")).amin(1)
    return positive - negative


for step in range(6):
    z = net(torch.randn(12, 6) + labels[:, None])
    loss = nn.functional.softplus(checkpoint(margins, z, use_reentrant=step % 2 == 0)).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
