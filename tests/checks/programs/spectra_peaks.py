import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(1)

amplitude = (torch.rand(512, 16) * 400 + 5).half()
y = amplitude.float()[:, :4].mean(1, keepdim=True) / 200


def features(a):
    power = a * a
    power = torch.nan_to_num(power)
    return (power.float().log() - 10) / 2


model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))
opt = torch.optim.Adam(model.parameters(), lr=3e-3)
for step in range(60):
    rows = torch.randint(512, (32,))
    loss = F.mse_loss(model(features(amplitude[rows])), y[rows])
    opt.zero_grad()
    loss.backward()
    opt.step()
print("loss", loss.item())
