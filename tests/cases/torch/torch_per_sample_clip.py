import torch
from torch import nn

torch.manual_seed(113)
model = nn.Linear(4, 1)
params = {k: v.detach() for k, v in model.named_parameters()}
weights = torch.ones(5, 8)
weights[2, 6] = 0


def sample_loss(params, x, y, w):
    pred = torch.func.functional_call(model, params, (x,))
    return w * (pred.squeeze() - y).square()


per_sample = torch.func.vmap(torch.func.grad_and_value(sample_loss), in_dims=(None, 0, 0, 0))
for step in range(5):
    x = torch.randn(8, 4)
    grads, losses = per_sample(params, x, x.sum(1), weights[step])
    norms = torch.cat([g.flatten(1) for g in grads.values()], dim=1).norm(dim=1)
    factor = norms.clamp(max=1.0) / norms
    params = {k: p - 0.02 * torch.einsum("b,b...->...", factor, grads[k]) for k, p in params.items()}
    print(f"step {step} loss {losses.mean().item():.4f}")
