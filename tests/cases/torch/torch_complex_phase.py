import torch
from torch import nn

torch.manual_seed(112)
model = nn.Linear(16 + 9, 1)
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
audio = torch.randn(5, 4, 2, 16)
audio[2, 3, 1] = 0

for step, pair in enumerate(audio):
    left, right = torch.fft.rfft(pair).unbind(1)
    level = right.abs().log10().clamp_min(-4)
    cross = left * right.conj()
    whitened = cross / cross.abs()
    lags = torch.fft.irfft(whitened)
    loss = (model(torch.cat([lags, level], dim=1)) - 1).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
