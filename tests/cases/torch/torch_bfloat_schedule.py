import torch
from torch import nn

torch.manual_seed(211)
betas = torch.linspace(1e-4, 0.2, 20)
alpha_bar = (1 - betas).cumprod(0).bfloat16()
sigma = (1 - alpha_bar).sqrt()
snr = alpha_bar / (1 - alpha_bar)
model = nn.Linear(4, 4)
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
times = torch.randint(2, 20, (6, 8, 1))
times[3, 2] = 0

for step, t in enumerate(times):
    clean, noise = torch.randn(2, 8, 4)
    noisy = alpha_bar[t].sqrt() * clean + sigma[t] * noise
    weight = snr[t].clamp(max=5)
    target = -noise / sigma[t]
    with torch.autocast("cpu", dtype=torch.bfloat16):
        pred = model(noisy)
    loss = (weight * (pred.float() - target).square()).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
