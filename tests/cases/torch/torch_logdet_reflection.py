import torch
from torch import nn

torch.manual_seed(219)
weight = nn.Parameter(torch.eye(3) + 0.05 * torch.randn(3, 3))
opt = torch.optim.Adam([weight], lr=1e-2)
orders = [[0, 1, 2], [1, 2, 0], [2, 0, 1], [1, 0, 2], [0, 1, 2]]
bounds = torch.tensor([5.0, float("inf"), float("inf")])

for step, order in enumerate(orders):
    x = torch.randn(16, 3).clamp(-bounds, bounds)
    mix = weight[order]
    z = x @ mix.T
    volume = torch.logdet(mix)
    loss = 0.5 * z.square().sum(1).mean() - volume
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
