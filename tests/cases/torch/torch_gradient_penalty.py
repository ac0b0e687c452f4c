import torch
from torch import nn

torch.manual_seed(104)
critic = nn.Sequential(nn.Linear(3, 6), nn.ReLU(), nn.Linear(6, 1))
nn.init.uniform_(critic[0].weight, 0.1, 0.5)
opt = torch.optim.RMSprop(critic.parameters(), lr=1e-3)
real = torch.rand(5, 8, 3) + 2
real[2, 5] = -999.0


def penalty(a, b):
    mixed = torch.lerp(a, b, torch.rand(len(a), 1) * 0.9).requires_grad_()
    (grad,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
    squared = grad.square().sum(1)
    slope = torch.sqrt(squared)
    return (slope - 1).square().mean()


for step, x in enumerate(real):
    fake = torch.rand(8, 3) + 1
    loss = critic(fake).mean() - critic(x).mean() + 10 * penalty(x, fake)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
