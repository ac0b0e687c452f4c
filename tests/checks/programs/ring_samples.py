import torch
from torch import nn

torch.manual_seed(1)

angle = torch.rand(1024) * 6.283
real = torch.stack([angle.cos(), angle.sin()], 1)
G = nn.Sequential(nn.Linear(5, 24), nn.ReLU(), nn.Linear(24, 2))
D = nn.Sequential(nn.Linear(2, 24), nn.LeakyReLU(0.2), nn.Linear(24, 1), nn.Sigmoid())
opt_g = torch.optim.Adam(G.parameters(), 2e-3, betas=(0.5, 0.999))
opt_d = torch.optim.Adam(D.parameters(), 2e-3, betas=(0.5, 0.999))
bce, ones, zeros = nn.BCELoss(), torch.ones(32), torch.zeros(32)

for step in range(60):
    D.zero_grad()
    bce(D(real[torch.randint(1024, (32,))]).view(-1), ones).backward()
    fake = G(torch.randn(32, 5))
    bce(D(fake.detach()).view(-1), zeros).backward()
    opt_d.step()
    G.zero_grad()
    loss = bce(D(fake).view(-1), ones)
    loss.backward()
    opt_g.step()
    if step % 10 == 0:
        G.eval()
        with torch.no_grad():
            preview = G(torch.randn(64, 5, generator=torch.Generator().manual_seed(7)))
        G.train()
        print("radius", preview.norm(dim=1).mean().item())
