import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(1)

y = torch.randint(4, (512,))
x = (torch.rand(4, 25)[y] + 0.15 * torch.randn(512, 25)).clamp(0, 1)
model = nn.Sequential(nn.Linear(25, 32), nn.ReLU(), nn.Linear(32, 4), nn.LogSoftmax(dim=1))
opt = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def perturb(inputs, labels):
    inputs = inputs.clone().requires_grad_(True)
    F.nll_loss(model(inputs), labels).backward()
    return (inputs + 0.05 * inputs.grad.sign()).clamp(0, 1).detach()


for step in range(50):
    rows = torch.randint(512, (32,))
    hard = perturb(x[rows], y[rows])
    opt.zero_grad()
    loss = F.cross_entropy(model(hard), y[rows])
    loss.backward()
    opt.step()
print("loss", loss.item())
