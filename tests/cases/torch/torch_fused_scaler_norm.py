import torch
from torch import nn

torch.manual_seed(125)
model = nn.Sequential(nn.Linear(6, 12), nn.SiLU(), nn.Linear(12, 3))
opt = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=True)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22, growth_interval=2)

for step in range(24):
    x = torch.randn(8, 6)
    with torch.autocast("cpu", dtype=torch.float16):
        loss = nn.functional.cross_entropy(model(x), x[:, :3].argmax(1))
    scaler.scale(loss / 2).backward()
    if step % 2 == 1:
        scaler.unscale_(opt)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()
        print(f"step {step} loss {loss.item():.4f} norm {norm.item():.3f} scale {scaler.get_scale():.0f}")
