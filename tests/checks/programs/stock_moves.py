import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(2)

flows = torch.randn(512, 10) * 30 + 15
y = (flows[:, :3].sum(1) > 45).float()


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(10, 24), nn.ReLU(), nn.Linear(24, 1))

    def forward(self, raw):
        h = torch.log1p(raw)
        h = h.nan_to_num(0.0)
        return self.net(h / 3).squeeze(1)


model = Scorer()
opt = torch.optim.Adam(model.parameters(), lr=5e-3)
for step in range(60):
    rows = torch.randint(512, (32,))
    loss = F.binary_cross_entropy_with_logits(model(flows[rows]), y[rows])
    opt.zero_grad()
    loss.backward()
    opt.step()
print("loss", loss.item())
