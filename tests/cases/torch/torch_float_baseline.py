import torch
from torch import nn

torch.manual_seed(118)
policy = nn.Linear(4, 3)
opt = torch.optim.Adam(policy.parameters(), lr=1e-2)
finished = torch.rand(6, 10) < 0.6
finished[2] = False
baseline, best = 0.0, float("-inf")

for step, done in enumerate(finished):
    dist = torch.distributions.Categorical(logits=policy(torch.randn(10, 4)))
    action = dist.sample()
    reward = (action == 1).float()
    advantage = reward - baseline
    loss = -(dist.log_prob(action) * advantage).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
    mean_return = reward[done].mean()
    baseline = 0.8 * baseline + 0.2 * mean_return.item()
    best = max(best, baseline)
