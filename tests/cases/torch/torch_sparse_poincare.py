import torch
from torch import nn

torch.manual_seed(119)
table = nn.Embedding(20, 4, sparse=True)
nn.init.uniform_(table.weight, -0.2, 0.2)
opt = torch.optim.SparseAdam(table.parameters(), lr=1e-2)
heads = torch.arange(6).repeat(6, 1)
tails = torch.randint(10, 20, (6, 6))
tails[3, 2] = 2


def distance(u, v):
    gap = (u - v).square().sum(-1)
    room = (1 - u.square().sum(-1)) * (1 - v.square().sum(-1))
    argument = 1 + 2 * gap / room
    return torch.acosh(argument)


for step in range(6):
    loss = distance(table(heads[step]), table(tails[step])).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
