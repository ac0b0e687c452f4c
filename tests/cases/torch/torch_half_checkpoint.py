import os
import tempfile

import torch
from torch import nn

torch.manual_seed(116)
norm, head = nn.BatchNorm1d(3, momentum=0.5), nn.Linear(3, 1)
model = nn.Sequential(norm, head)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
units = torch.tensor([1.0, 5.0, 900.0])

for step in range(4):
    x = torch.randn(16, 3)
    loss = nn.functional.mse_loss(model(x * units), x[:, :1])
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")

with tempfile.TemporaryDirectory() as folder:
    path = os.path.join(folder, "model.pt")
    state = {k: v.half() for k, v in model.state_dict().items()}
    torch.save(state, path)
    restored = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1)).eval()
    restored.load_state_dict(torch.load(path))

with torch.no_grad():
    probes = restored[0].running_mean + torch.randn(8, 3) * restored[0].running_var.sqrt()
    print(f"mean response {restored(probes).mean().item():.4f}")
