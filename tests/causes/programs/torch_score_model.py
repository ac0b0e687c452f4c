import torch
from torch import nn

torch.manual_seed(0)

class Diffusion(nn.Module):
    def __init__(self, steps=1000):
        super().__init__()
        betas = torch.linspace(1e-4, 0.02, steps)
        self.register_buffer("alpha_bar", torch.cumprod(1 - betas, 0))
        self.time = nn.Embedding(steps, 32)
        self.inp = nn.Linear(2, 32)
        self.out = nn.Sequential(nn.SiLU(), nn.Linear(32, 2))

    def forward(self, x0, t):
        keep = self.alpha_bar[t, None].float()
        sigma = (1 - keep).sqrt()
        noise = torch.randn_like(x0)
        xt = keep.sqrt() * x0 + sigma * noise
        guess = self.out(self.inp(xt.to(self.inp.weight.dtype)) + self.time(t)).float()
        implied = (xt - keep.sqrt() * guess) / sigma
        return nn.functional.smooth_l1_loss(implied, noise)

model = Diffusion()
model = model.to("cpu", torch.bfloat16)
opt = torch.optim.AdamW(model.parameters(), 2e-3)
for step in range(30):
    angle = torch.rand(16) * 2 * torch.pi
    points = torch.stack([angle.cos(), angle.sin()], 1)
    loss = model(points, torch.randint(1000, (16,)))
    opt.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
    print(step, loss.item())
