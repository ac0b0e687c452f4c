import math

import torch
from torch import nn

torch.manual_seed(2)

points = torch.rand(48, 1).requires_grad_(True)
ends = torch.tensor([[0.0], [1.0]])
net = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
opt = torch.optim.LBFGS(net.parameters(), lr=0.1, max_iter=1, history_size=5)


def closure():
    opt.zero_grad()
    u = net(points)
    du = torch.autograd.grad(u.sum(), points, create_graph=True)[0]
    residual = du - math.pi * torch.cos(math.pi * points.detach())
    loss = residual.pow(2).mean() + net(ends).pow(2).mean()
    loss.backward()
    return loss


losses = []
for step in range(40):
    losses.append(opt.step(closure).item())
print("loss", losses[-1])
