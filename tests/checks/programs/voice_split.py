import torch
from torch import nn

torch.manual_seed(2)

clean = torch.randn(60, 12, 4) @ torch.randn(4, 20) * 0.5
clean[38, 5] *= 1e-3
noisy = clean + 0.3 * torch.randn_like(clean)
model = nn.Sequential(nn.Linear(20, 40), nn.GELU(), nn.Linear(40, 20))
opt = torch.optim.Adam(model.parameters(), lr=3e-3)


def relative_error(guess, true):
    energy = true.pow(2).sum(-1) + 1e-8
    return ((guess - true).pow(2).sum(-1) / energy).mean()


losses = []
for mix, true in zip(noisy, clean):
    loss = relative_error(model(mix), true)
    opt.zero_grad()
    loss.backward()
    opt.step()
    losses.append(loss.item())
print("loss", losses[-1])
