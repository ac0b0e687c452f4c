import copy

import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(1)

x = torch.randn(512, 20)
y = x[:, :4] * 0.5 + x[:, 4:8]
model = nn.Sequential(nn.Linear(20, 48), nn.GELU(), nn.Linear(48, 4))
average = copy.deepcopy(model).to(torch.bfloat16).requires_grad_(False)
opt = torch.optim.Adam(model.parameters(), lr=1e-3)

for step in range(90):
    rows = torch.randint(448, (32,))
    loss = F.mse_loss(model(x[rows]), y[rows])
    opt.zero_grad()
    loss.backward()
    opt.step()
    with torch.no_grad():
        for kept, live in zip(average.parameters(), model.parameters()):
            kept.lerp_(live.to(kept.dtype), 0.001)

average.eval()
with torch.no_grad():
    print("test", F.mse_loss(average(x[448:].bfloat16()).float(), y[448:]).item())
