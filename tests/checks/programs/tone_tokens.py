import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(1)

data = torch.randn(512, 3) @ torch.randn(3, 16) * 0.5
encoder = nn.Sequential(nn.Linear(16, 24), nn.ReLU(), nn.Linear(24, 4))
decoder = nn.Sequential(nn.Linear(4, 24), nn.ReLU(), nn.Linear(24, 16))
book = nn.Embedding(32, 4)
nn.init.normal_(book.weight, std=0.3)
opt = torch.optim.Adam([*encoder.parameters(), *decoder.parameters(), *book.parameters()], lr=3e-3)

for step in range(60):
    batch = data[torch.randint(512, (32,))]
    z = encoder(batch)
    distance = (z ** 2).sum(1, keepdim=True) + (book.weight ** 2).sum(1) - 2 * z @ book.weight.T
    q = book(distance.argmin(1))
    passed = z + (q - z).detach()
    loss = F.mse_loss(decoder(passed), batch) + F.mse_loss(q, z.detach()) + 0.25 * F.mse_loss(z, q.detach())
    opt.zero_grad()
    loss.backward()
    opt.step()
print("loss", loss.item())
