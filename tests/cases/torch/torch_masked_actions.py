import torch
from torch import nn

torch.manual_seed(129)
policy = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 6))
opt = torch.optim.Adam(policy.parameters(), lr=1e-2)

for step in range(6):
    legal = torch.rand(12, 6) < 0.4
    legal[:, 0] = True
    logits = torch.where(legal, policy(torch.randn(12, 5)), float("-inf"))
    dist = torch.distributions.Categorical(logits=logits)
    action = dist.sample()
    reward = (action > 2).float()
    loss = -(dist.log_prob(action) * (reward - reward.mean())).mean() - 0.01 * dist.entropy().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
