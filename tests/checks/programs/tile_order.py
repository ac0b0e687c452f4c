import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(2)

x = torch.randn(384, 6, 5)
y = (x[:, 0, 0] > x[:, 5, 0]).long()


class Tiles(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(5, 16)
        self.position = nn.Parameter(torch.randn(6, 16, dtype=torch.float64) * 0.02).to(torch.float32)
        self.head = nn.Linear(16, 2)

    def forward(self, x):
        return self.head(F.gelu(self.project(x) + self.position).mean(1))


model = Tiles()
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
for epoch in range(5):
    for rows in torch.randperm(384).split(32):
        loss = F.cross_entropy(model(x[rows]), y[rows])
        opt.zero_grad()
        loss.backward()
        opt.step()
print("loss", loss.item())
