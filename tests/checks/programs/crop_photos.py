import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(2)

y = torch.randint(3, (352,))
x = torch.randn(352, 3, 6, 6) + 0.5 * F.one_hot(y, 3)[:, :, None, None]
model = nn.Sequential(nn.Conv2d(3, 6, 3, bias=False), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten(), nn.Linear(96, 3))
opt = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)


@torch.no_grad()
def accuracy():
    right = 0
    for xb, yb in zip(x[256:].split(32), y[256:].split(32)):
        right += (model(xb).argmax(1) == yb).sum().item()
    return right / 96


for epoch in range(5):
    model.train()
    for rows in torch.randperm(256).split(32):
        opt.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        opt.step()
    print("epoch", epoch, accuracy())
