import torch
from torch import nn

torch.manual_seed(213)
net = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1)).double()
opt = torch.optim.Adam(net.parameters(), lr=1e-2)


def solution(x):
    envelope = x.pow(1.5)
    return envelope * net(x)


for step in range(5):
    x = torch.linspace(0, 1, 8) if step == 2 else torch.rand(8) * 0.9 + 0.05
    x = x.double()[:, None].requires_grad_()
    (slope,) = torch.autograd.grad(solution(x).sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
    loss = (curvature + 1).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
