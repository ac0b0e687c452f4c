import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(2)


class Patched(nn.Module):
    def __init__(self, a, b):
        super().__init__()
        self.base = nn.Linear(a, b).bfloat16().requires_grad_(False)
        self.down, self.up = nn.Linear(a, 3, bias=False), nn.Linear(3, b, bias=False)
        self.drop = nn.Dropout(0.05)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x.bfloat16()).float() + 2 * self.up(torch.tanh(self.down(self.drop(x))))


x = torch.randn(512, 14)
y = x[:, :3].argmax(1)
model = nn.Sequential(Patched(14, 24), nn.ReLU(), Patched(24, 3))
opt = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda s: min(1.0, s / 10))
for step in range(60):
    rows = torch.randint(448, (32,))
    F.cross_entropy(model(x[rows]), y[rows]).backward()
    opt.step()
    schedule.step()
    model.zero_grad()

model.eval()
with torch.no_grad():
    print("test", F.cross_entropy(model(x[448:]), y[448:]).item())
