import torch
from torch import nn

torch.manual_seed(224)
gen = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2))
disc = nn.Sequential(nn.Linear(2, 8), nn.LeakyReLU(0.2), nn.Linear(8, 1))
opt_g, opt_d = torch.optim.Adam(gen.parameters(), lr=1e-3), torch.optim.Adam(disc.parameters(), lr=1e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
softplus = nn.functional.softplus

for step in range(12):
    with torch.autocast("cpu", dtype=torch.float16):
        fake = gen(torch.randn(8, 3))
        loss_d = (softplus(disc(fake.detach()).float()) + softplus(-disc(torch.randn(8, 2) + 2).float())).mean()
    opt_d.zero_grad()
    scaler.scale(loss_d).backward()
    scaler.step(opt_d)
    with torch.autocast("cpu", dtype=torch.float16):
        loss_g = softplus(-disc(fake).float()).mean()
    opt_g.zero_grad()
    scaler.scale(loss_g).backward()
    scaler.step(opt_g)
    scaler.update()
    print(f"step {step} d {loss_d.item():.4f} g {loss_g.item():.4f} scale {scaler.get_scale():.0f}")
