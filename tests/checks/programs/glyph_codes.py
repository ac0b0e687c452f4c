import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)


class Quantizer(nn.Module):
    def __init__(self, n, d):
        super().__init__()
        self.book = nn.Embedding(n, d)
        self.book.weight.data.uniform_(-0.3, 0.3)

    def forward(self, z):
        z = z.permute(0, 2, 3, 1)
        flat = z.reshape(-1, z.size(-1))
        idx = torch.cdist(flat, self.book.weight).argmin(1)
        q = self.book(idx).view_as(z)
        penalty = 1.25 * F.mse_loss(q, z.detach())
        q = (z + (q - z)).detach()
        return q.permute(0, 3, 1, 2), penalty


enc = nn.Sequential(nn.Conv2d(1, 8, 4, 2, 1), nn.GELU(), nn.Conv2d(8, 8, 3, 1, 1))
dec = nn.Sequential(nn.ConvTranspose2d(8, 8, 4, 2, 1), nn.GELU(), nn.Conv2d(8, 1, 3, 1, 1))
vq = Quantizer(16, 8)
opt = torch.optim.AdamW(nn.ModuleList([enc, vq, dec]).parameters(), 3e-3)
for step in range(50):
    x = F.interpolate(torch.randn(8, 1, 2, 2), size=8, mode="bilinear")
    q, penalty = vq(enc(x))
    loss = F.mse_loss(dec(q), x) + penalty
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
