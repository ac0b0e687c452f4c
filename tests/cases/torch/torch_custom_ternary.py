import torch
from torch import nn

torch.manual_seed(215)


class Ternary(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        peak = x.abs().amax(-1, keepdim=True)
        unit = x / peak
        return unit.round().mul_(peak)

    @staticmethod
    def backward(ctx, grad):
        return grad


first, second = nn.Linear(5, 16, bias=False), nn.Linear(16, 2)
opt = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.05, momentum=0.9, fused=True)
data = torch.randn(5, 6, 5)
data[2, 5] = 0
for step, x in enumerate(data):
    h = Ternary.apply(first(x).relu())
    loss = nn.functional.cross_entropy(second(h), (x[:, 0] > 0).long())
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
