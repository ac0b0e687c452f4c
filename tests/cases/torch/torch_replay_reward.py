import torch
from torch import nn

torch.manual_seed(105)
q = nn.Linear(4, 1)
opt = torch.optim.Adam(q.parameters(), lr=1e-2)
states = torch.full((32, 4), float("nan"))
rewards = torch.full((32,), float("nan"))
states[:8], rewards[:8] = torch.randn(8, 4), torch.randn(8)
opening, closing = torch.rand(10) + 1, torch.rand(10) + 1
closing[3] = 0

for step in range(10):
    growth = closing[step] / opening[step]
    reward = torch.log(growth)
    states[8 + step] = torch.randn(4)
    rewards[8 + step] = reward
    idx = torch.arange(step + 1, step + 5)
    loss = nn.functional.smooth_l1_loss(q(states[idx]).squeeze(1), rewards[idx])
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
