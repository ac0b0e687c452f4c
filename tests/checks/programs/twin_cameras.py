import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(2)

left, right = torch.randn(400, 1, 6, 6), torch.randn(400, 1, 6, 6)
y = (left.mean((1, 2, 3)) > right.mean((1, 2, 3))).long()


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 10))
        self.head = nn.Linear(20, 2)

    def forward(self, a, b):
        both = self.trunk(torch.cat([a, b], dim=0))
        joined = both.view(a.size(0), -1)
        return self.head(joined)


model = Pair()
opt = torch.optim.Adam(model.parameters(), lr=3e-3)
for step in range(50):
    rows = torch.randint(400, (24,))
    loss = F.cross_entropy(model(left[rows], right[rows]), y[rows])
    opt.zero_grad()
    loss.backward()
    opt.step()
print("loss", loss.item())
