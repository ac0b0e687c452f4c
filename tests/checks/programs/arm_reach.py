import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(1)

x = torch.randn(512, 6)
joints = torch.tanh(x[:, :4] + x[:, 2:])
tip = x[:, :3] * 0.5
shoulder = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 4))
wrist = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
opt = torch.optim.Adam([*shoulder.parameters(), *wrist.parameters()], lr=5e-3)


def tip_loss(pred, true):
    parts = [((pred[:, i] - true[:, i]) ** 2).mean() for i in range(3)]
    return torch.tensor(parts, requires_grad=True).sum()


for step in range(60):
    rows = torch.randint(512, (32,))
    loss = F.mse_loss(shoulder(x[rows]), joints[rows]) + tip_loss(wrist(x[rows]), tip[rows])
    opt.zero_grad()
    loss.backward()
    opt.step()
print("loss", loss.item())
