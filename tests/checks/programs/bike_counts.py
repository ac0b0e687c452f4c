import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(1)

x = torch.randn(512, 7)
count = F.softplus(x[:, :1] + 0.5 * x[:, 1:2]) * 2


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1 = nn.Linear(7, 32)
        self.fc2 = nn.Linear(32, 1)
        nn.init.constant_(self.fc2.bias, -4.6)

    def forward(self, x):
        h = torch.tanh(self.fc1(x))
        return F.relu(self.fc2(h))


model = Counter()
opt = torch.optim.Adam(model.parameters(), lr=3e-3)
for step in range(60):
    rows = torch.randint(512, (32,))
    loss = F.l1_loss(model(x[rows]), count[rows])
    opt.zero_grad()
    loss.backward()
    opt.step()
print("loss", loss.item())
