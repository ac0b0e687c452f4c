import torch
from torch import nn

torch.manual_seed(210)
model = nn.Linear(4, 3)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
scaler = torch.amp.GradScaler("cpu", init_scale=16.0)

for step in range(9):
    x = torch.randn(8, 4)
    with torch.autocast("cpu", dtype=torch.float16):
        out = model(x).float()
    offset = out - out[:1]
    squared = offset.square().sum(1)
    radius = squared.sqrt()
    loss = (radius - 1).square().mean()
    opt.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(opt)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(opt)
    scaler.update()
    print(f"step {step} loss {loss.item():.4f} norm {norm.item():.3f} scale {scaler.get_scale():g}")
