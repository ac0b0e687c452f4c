import torch
from torch import nn

torch.manual_seed(207)


class Quantiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", 4 * torch.eye(4))

    def forward(self, z):
        nearest = (z.detach()[:, None] - self.codes).square().sum(-1).argmin(1)
        chosen = self.codes[nearest]
        assigned = nn.functional.one_hot(nearest, 4).float()
        totals, counts = assigned.T @ z.detach(), assigned.sum(0)[:, None]
        torch.div(totals, counts, out=self.codes)
        return chosen


scale, quantiser = nn.Parameter(torch.ones(4)), Quantiser()
opt = torch.optim.SGD([scale], lr=0.01)
for step in range(6):
    cluster = torch.arange(12) % (3 if step == 3 else 4)
    z = (4 * torch.eye(4)[cluster] + 0.2 * torch.randn(12, 4)) * scale
    loss = nn.functional.mse_loss(z, quantiser(z))
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
