import torch
from torch import nn

torch.manual_seed(230)
trunk, heads = nn.Linear(4, 6), nn.ModuleList([nn.Linear(6, 1), nn.Linear(6, 1)])
nn.init.zeros_(heads[1].bias)
params = [*trunk.parameters(), *heads.parameters()]

for step in range(6):
    x = torch.randn(8, 4)
    h = trunk(x).tanh()
    loss = (heads[0](h) - x[:, :1]).square().mean() + (step >= 3) * (heads[1](h) - x[:, 1:2]).square().mean()
    grads = torch.autograd.grad(loss, params)
    with torch.no_grad():
        sizes, slopes = torch.stack(torch._foreach_norm(params)), torch.stack(torch._foreach_norm(grads))
        trust = torch.where((sizes > 0) & (slopes > 0), sizes / slopes, 1.0)
        for p, g, ratio in zip(params, grads, trust, strict=True):
            p.addcmul_(g, ratio, value=-0.02)
    print(f"step {step} loss {loss.item():.4f}")
