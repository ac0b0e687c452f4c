import torch
from torch import nn

torch.manual_seed(108)
trunk, main, aux = nn.Linear(5, 8), nn.Linear(8, 1), nn.Linear(8, 1)
params = list(nn.ModuleList([trunk, main, aux]).parameters())
velocity = [torch.zeros_like(p) for p in params]

for step in range(6):
    x = torch.randn(16, 5)
    h = trunk(x).tanh()
    weight = max(0.0, 1 - step / 3)
    loss = (main(h) - x[:, :1]).square().mean() + weight * (aux(h) - x[:, 1:2]).square().mean()
    grads = list(torch.autograd.grad(loss, params))
    with torch.no_grad():
        norms = torch._foreach_norm(grads)
        torch._foreach_div_(grads, norms)
        torch._foreach_lerp_(velocity, grads, 0.1)
        torch._foreach_add_(params, velocity, alpha=-0.05)
    print(f"step {step} loss {loss.item():.4f}")
