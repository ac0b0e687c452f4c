import copy

import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(2)

actor = nn.Sequential(nn.Linear(3, 20), nn.ReLU(), nn.Linear(20, 1), nn.Tanh())
critic = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1))
slow = copy.deepcopy(critic)
actor_opt = torch.optim.Adam(actor.parameters(), lr=1e-3)
critic_opt = torch.optim.Adam(critic.parameters(), lr=5e-3)

for step in range(60):
    s = torch.randn(32, 3)
    with torch.no_grad():
        a = (actor(s) + 0.4 * torch.randn(32, 1)).clamp(-1, 1)
        reward = -(a[:, 0] - 0.5 * s[:, 0]) ** 2
        s2 = 0.8 * s + 0.1 * a
        goal = reward.unsqueeze(1) + 0.9 * slow(torch.cat([s2, actor(s2)], 1))
    critic_opt.zero_grad()
    F.mse_loss(critic(torch.cat([s, a], 1)), goal).backward()
    critic_opt.step()
    actor_opt.zero_grad()
    (-critic(torch.cat([s, actor(s)], 1)).mean()).backward()
    actor_opt.step()
    for t, p in zip(slow.parameters(), critic.parameters()):
        t.data.copy_(0.98 * t.data + 0.02 * p.data)
print("reward", reward.mean().item())
