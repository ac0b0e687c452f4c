import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(2)

x = torch.randn(512, 12)
y = x[:, :2] * 2 + 0.4 * torch.randn(512, 2)
model = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 2))
opt = torch.optim.AdamW(model.parameters(), lr=5e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0 ** 20, growth_interval=15)

for step in range(70):
    rows = torch.randint(512, (32,))
    opt.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        out = model(x[rows])
    loss = F.mse_loss(out.float(), y[rows])
    scaler.scale(loss).backward()
    scaler.step(opt)
    scaler.update()
print("loss", loss.item(), "scale", scaler.get_scale())
