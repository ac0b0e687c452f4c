import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(1)

full = torch.randn(448, 8)
y = full[:, :3].sum(1)
x = full.masked_fill(torch.rand(448, 8) < 0.15, float("nan"))
model = nn.Sequential(nn.Linear(16, 48), nn.ReLU(), nn.Dropout(0.2), nn.Linear(48, 1))
opt = torch.optim.Adam(model.parameters(), lr=5e-3)


def predict(raw):
    seen = (~raw.isnan()).float()
    return model(torch.cat([torch.nan_to_num(raw, nan=0.0), seen], 1)).squeeze(1)


for step in range(60):
    rows = torch.randint(384, (32,))
    loss = F.smooth_l1_loss(predict(x[rows]), y[rows])
    opt.zero_grad()
    loss.backward()
    opt.step()

with torch.no_grad():
    draws = torch.stack([predict(x[384:]) for _ in range(25)])
print("error", (draws.mean(0) - y[384:]).abs().mean().item(), "spread", draws.std(0).mean().item())
