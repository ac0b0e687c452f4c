import torch
from torch import nn

torch.manual_seed(201)
gen, disc = nn.Linear(3, 2), nn.Sequential(nn.Linear(2, 1), nn.Sigmoid())
nn.init.constant_(disc[0].weight, -0.5)
opt_g, opt_d = torch.optim.Adam(gen.parameters(), lr=1e-2), torch.optim.Adam(disc.parameters(), lr=1e-2)
real = torch.rand(6, 8, 2)
real[3, 4] = 255.0

for step, x in enumerate(real):
    fake = gen(torch.randn(8, 3))
    fake_term = torch.log(1 - disc(fake.detach()))
    real_term = torch.log(disc(x))
    loss_d = -(real_term + fake_term).mean()
    opt_d.zero_grad()
    loss_d.backward()
    opt_d.step()
    loss_g = -torch.log(disc(fake)).mean()
    opt_g.zero_grad()
    loss_g.backward()
    opt_g.step()
    print(f"step {step} d {loss_d.item():.4f} g {loss_g.item():.4f}")
