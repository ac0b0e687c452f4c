import torch
from torch import nn

torch.manual_seed(122)
emit = nn.Linear(5, 3)
transitions = nn.Parameter(torch.zeros(3, 3))
opt = torch.optim.SGD([transitions, *emit.parameters()], lr=0.05)
forbidden = torch.tensor([[0, 0, 1], [0, 0, 0], [0, 0, 0]], dtype=torch.bool)
start = torch.tensor([0.0, float("-inf"), float("-inf")])
tags = torch.tensor([0, 1, 2, 0, 1])

for step in range(3):
    scores = emit(torch.randn(5, 5))
    moves = transitions.masked_fill(forbidden, float("-inf"))
    alpha = start + scores[0]
    for t in range(1, 5):
        paths = alpha[:, None] + moves
        reached = torch.logsumexp(paths, dim=0)
        alpha = reached + scores[t]
    gold = scores[torch.arange(5), tags].sum() + moves[tags[:-1], tags[1:]].sum()
    loss = torch.logsumexp(alpha, dim=0) - gold
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
