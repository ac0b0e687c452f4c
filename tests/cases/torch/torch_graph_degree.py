import torch
from torch import nn

torch.manual_seed(128)
first, second = nn.Linear(5, 8), nn.Linear(8, 2)
opt = torch.optim.Adam([*first.parameters(), *second.parameters()], lr=1e-2, foreach=True)

for step in range(5):
    edges = (torch.rand(12, 12) < 0.12).triu(1)
    edges[:, -1] = False
    adjacency = (edges | edges.T).float()
    inverse = adjacency.sum(1).pow(-0.5)
    inverse[inverse == float("inf")] = 0
    propagate = (inverse[:, None] * adjacency * inverse).to_sparse()
    x = torch.randn(12, 5)
    h = torch.sparse.mm(propagate, first(x)).relu()
    loss = nn.functional.cross_entropy(second(h), (x[:, 0] > 0).long())
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
