import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(1)

actor = nn.Sequential(nn.Linear(5, 24), nn.Tanh(), nn.Linear(24, 3))
critic = nn.Sequential(nn.Linear(5, 24), nn.Tanh(), nn.Linear(24, 1))
opt = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=1e-2)

for iteration in range(12):
    obs = torch.randn(64, 5)
    with torch.no_grad():
        dist = torch.distributions.Categorical(logits=actor(obs))
        action = dist.sample()
        old = dist.log_prob(action)
        reward = (action == obs[:, :3].argmax(1)).float()
        adv = reward - critic(obs).squeeze(-1)
        adv = (adv - adv.mean()) / (adv.std() + 1e-8)
    for epoch in range(5):
        dist = torch.distributions.Categorical(logits=actor(obs))
        ratio = (dist.log_prob(action) - old).exp()
        policy = -torch.min(ratio * adv, ratio.clamp(0.8, 1.2) * adv).mean()
        loss = policy + 0.5 * F.mse_loss(critic(obs).squeeze(-1), reward) - 0.01 * dist.entropy().mean()
        opt.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(actor.parameters(), 0.5)
        opt.step()
print("reward", reward.mean().item())
