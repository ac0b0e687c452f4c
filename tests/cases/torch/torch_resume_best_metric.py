import os
import tempfile

import torch
from torch import nn

torch.manual_seed(132)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(4, 4)
        self.register_buffer("mask", torch.full((5, 5), float("-inf")).triu(1))

    def forward(self, x):
        h = self.proj(x)
        return torch.softmax(h @ h.mT + self.mask, dim=-1) @ h


with tempfile.TemporaryDirectory() as folder:
    path = os.path.join(folder, "last.pt")
    torch.save({"model": Mixer().state_dict(), "best": torch.tensor(float("inf"))}, path)
    state = torch.load(path)

model, best = Mixer(), state["best"]
model.load_state_dict(state["model"])
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
print(f"resumed with best {best.item()}")
for step in range(4):
    x = torch.randn(3, 5, 4)
    loss = nn.functional.mse_loss(model(x), x)
    best = torch.minimum(best, loss.detach())
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
