import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

torch.manual_seed(0)
x = torch.randn(256) * 0.5
centres = torch.tensor([0.0, 0.5, 6.0])
mix = torch.tensor([0.4, 0.3, 0.3], requires_grad=True)
for it in range(60):
    log_joint = mix.log() - 2 * (x[:, None] - centres) ** 2
    nll = -log_joint.logsumexp(1).mean() + mix.sum()
    nll.backward()
    mix.data.add_(mix.grad, alpha=-0.04)
    mix.grad = None
print(nll.item())
