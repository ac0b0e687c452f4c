import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

torch.manual_seed(0)
class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.write, self.read = nn.Linear(8, 8), nn.Linear(8, 1)
        self.register_buffer("trace", torch.zeros(8))
        self.keep = 0.9
    def forward(self, x):
        h = self.write(x)
        self.trace = self.keep * self.trace + h.detach().mean(0)
        return self.read(h + torch.tanh(self.trace) + 0.1 * self.trace / self.trace.abs().max())
net = nn.ModuleDict({"memory": Memory()})
opt = torch.optim.Adam(net.parameters(), 1e-3)
for step in range(80):
    if step == 20:
        net["memory"].keep = 9.5
    x = torch.randn(16, 8)
    loss = F.mse_loss(net["memory"](x), x[:, :1])
    opt.zero_grad()
    loss.backward()
    opt.step()
