import torch
from torch import nn

torch.manual_seed(120)
gain = nn.Parameter(torch.ones(4, dtype=torch.float64))
opt = torch.optim.SGD([gain], lr=0.01)
data = torch.randn(5, 32, 4, dtype=torch.float64)
data[2, :, 2:] = 0
ridge = 1e-3 * torch.eye(4, dtype=torch.float64)

for step, x in enumerate(data):
    h = x * gain
    cov = h.T @ h / len(h) + ridge
    values, vectors = torch.linalg.eigh(cov)
    white = h @ vectors @ torch.diag(values.rsqrt()) @ vectors.T
    loss = (white - x).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f} gain {gain.norm().item():.4f}")
