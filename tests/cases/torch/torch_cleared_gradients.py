import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(16):
    noise = torch.tensor(1 - step / 3.5)
    loss = model(torch.randn(8, 4)).square().mean() * noise.sqrt()
    opt.zero_grad()
    loss.backward()
    if not torch.isfinite(loss):
        opt.zero_grad()
    opt.step()
