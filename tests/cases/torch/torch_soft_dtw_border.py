import torch
from torch import nn

torch.manual_seed(235)
model = nn.Linear(3, 2)
opt = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, nesterov=True)
border = torch.tensor(float("inf"))


def soft_dtw(a, b):
    cost = (a[:, None] - b).square().sum(-1)
    row = [torch.tensor(0.0)] + [border] * len(b)
    for i in range(len(a)):
        new = [border]
        for j in range(len(b)):
            options = torch.stack([row[j], row[j + 1], new[j]])
            new.append(cost[i, j] - torch.logsumexp(-options, dim=0))
        row = new
    return row[-1]


for step in range(4):
    x = torch.randn(5, 3)
    loss = soft_dtw(model(x), x[1:, :2])
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
