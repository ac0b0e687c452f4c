import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

torch.manual_seed(0)
class Quantizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.cat([torch.randn(3, 4) * 0.3, torch.full((1, 4), 9.0)]))
        self.register_buffer("usage", torch.ones(4))
        self.register_buffer("totals", self.codes.clone())
    def forward(self, z):
        hot = F.one_hot(torch.cdist(z.detach(), self.codes).argmin(1), 4).float()
        picked = hot @ self.codes
        self.usage.mul_(0.3).add_(hot.sum(0), alpha=0.7)
        self.totals.mul_(0.3).add_(hot.T @ z.detach(), alpha=0.7)
        self.codes.copy_(self.totals / self.usage[:, None])
        return F.mse_loss(z, picked)
model = nn.Sequential(nn.Linear(6, 4), Quantizer())
opt = torch.optim.SGD(model.parameters(), 1e-3)
for step in range(110):
    loss = model(torch.randn(64, 6))
    opt.zero_grad()
    loss.backward()
    opt.step()
