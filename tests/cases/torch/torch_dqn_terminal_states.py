import torch
from torch import nn

torch.manual_seed(225)
online, frozen = nn.Linear(4, 3), nn.Linear(4, 3).requires_grad_(False)
opt = torch.optim.RMSprop(online.parameters(), lr=1e-2, foreach=True)
states, following = torch.randn(2, 40, 4)
actions, rewards = torch.randint(0, 3, (40, 1)), torch.randn(40)
legal = torch.rand(40, 3) < 0.4

for step in range(6):
    idx = torch.randint(0, 40, (16,))
    future = frozen(following[idx]).masked_fill(~legal[idx], float("-inf")).max(1).values
    bootstrapped = rewards[idx] + 0.99 * future
    target = torch.where(legal[idx].any(1), bootstrapped, rewards[idx])
    loss = nn.functional.smooth_l1_loss(online(states[idx]).gather(1, actions[idx]).squeeze(1), target)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
    with torch.no_grad():
        torch._foreach_lerp_(list(frozen.parameters()), list(online.parameters()), 0.1)
