import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(1)

x = torch.randn(512, 9)
y = torch.sin(x[:, :1]) + x[:, 1:2] * x[:, 2:3]


class MLP(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.hidden = []
        for a, b in zip(sizes, sizes[1:]):
            self.hidden.append(nn.Linear(a, b))
        self.out = nn.Linear(sizes[-1], 1)

    def forward(self, h):
        for layer in self.hidden:
            h = F.silu(layer(h))
        return self.out(h)


net = MLP([9, 40, 24])
opt = torch.optim.Adam(net.parameters(), lr=1e-2)
for step in range(70):
    rows = torch.randint(512, (32,))
    opt.zero_grad()
    loss = F.mse_loss(net(x[rows]), y[rows])
    loss.backward()
    opt.step()
print("loss", loss.item())
