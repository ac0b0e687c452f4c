import torch
from torch import nn

torch.manual_seed(1)

data = torch.randn(512, 4) @ torch.randn(4, 18) * 0.5
encoder = nn.Sequential(nn.Linear(18, 32), nn.SiLU(), nn.Linear(32, 12))
decoder = nn.Sequential(nn.Linear(6, 32), nn.SiLU(), nn.Linear(32, 18))
opt = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=3e-3)


def sample(mean, logvar, seed=42):
    gen = torch.Generator().manual_seed(seed)
    eps = torch.randn(mean.shape, generator=gen)
    return mean + eps * (0.5 * logvar).exp()


for step in range(60):
    batch = data[torch.randint(512, (32,))]
    mean, logvar = encoder(batch).chunk(2, dim=1)
    rebuilt = decoder(sample(mean, logvar))
    kl = -0.5 * (1 + logvar - mean ** 2 - logvar.exp()).sum(1).mean()
    loss = ((rebuilt - batch) ** 2).sum(1).mean() + kl
    opt.zero_grad()
    loss.backward()
    opt.step()
print("loss", loss.item())
