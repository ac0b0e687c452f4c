import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(2)

who = torch.randint(8, (512,))
x = torch.randn(8, 20)[who] + torch.randn(512, 20)


class CosineLoss(nn.Module):
    def __init__(self, classes, width):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(classes, width))

    def forward(self, features, labels):
        cosine = F.linear(F.normalize(features), F.normalize(self.centres))
        return F.cross_entropy(10 * (cosine - 0.2 * F.one_hot(labels, cosine.shape[1])), labels)


net = nn.Sequential(nn.Linear(20, 32), nn.PReLU(), nn.Linear(32, 6))
criterion = CosineLoss(8, 6)
opt = torch.optim.SGD(net.parameters(), lr=0.02, momentum=0.9)
for step in range(60):
    rows = torch.randint(512, (32,))
    opt.zero_grad()
    loss = criterion(net(x[rows]), who[rows])
    loss.backward()
    opt.step()
print("loss", loss.item())
