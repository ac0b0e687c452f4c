import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(2)

y = torch.randint(4, (512,))
x = torch.randn(4, 12)[y] + 1.3 * torch.randn(512, 12)
model = nn.Sequential(nn.Linear(12, 28), nn.ReLU(), nn.Linear(28, 4))
weights = list(model.parameters())
opt = torch.optim.SGD(weights, lr=0.05, momentum=0.9)

for step in range(50):
    rows = torch.randint(512, (32,))
    F.cross_entropy(model(x[rows]), y[rows], label_smoothing=0.1).backward()
    with torch.no_grad():
        norm = torch.stack([p.grad.norm() for p in weights]).norm() + 1e-12
        moves = [0.05 * p.grad / norm for p in weights]
        for p, move in zip(weights, moves):
            p.add_(move)
    opt.zero_grad()
    loss = F.cross_entropy(model(x[rows]), y[rows], label_smoothing=0.1)
    loss.backward()
    with torch.no_grad():
        for p, move in zip(weights, moves):
            p.sub_(move)
    opt.step()
    opt.zero_grad()
print("loss", loss.item())
