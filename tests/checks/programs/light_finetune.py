import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(2)

x = torch.randn(512, 24)
y = x[:, :4].argmax(1)
model = nn.Sequential(nn.Linear(24, 40), nn.Tanh(), nn.Linear(40, 4))
model.half()
opt = torch.optim.SGD(model.parameters(), lr=1e-4)


def batch_loss(rows):
    return F.cross_entropy(model(x[rows].half()).float(), y[rows])


for step in range(70):
    loss = batch_loss(torch.randint(448, (32,)))
    opt.zero_grad()
    loss.backward()
    opt.step()

model.eval()
with torch.no_grad():
    print("test", batch_loss(torch.arange(448, 512)).item())
