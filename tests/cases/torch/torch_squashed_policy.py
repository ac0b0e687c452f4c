import torch
from torch import nn

torch.manual_seed(204)
actor = nn.Linear(4, 2)
log_std = nn.Parameter(torch.full((2,), -1.0))
opt = torch.optim.Adam([log_std, *actor.parameters()], lr=1e-2)
observations = torch.randn(7, 8, 4)
observations[4, 3] *= 150
limit = torch.tensor([3.0, float("inf")])

for step, obs in enumerate(observations):
    dist = torch.distributions.Normal(actor(obs), log_std.exp(), validate_args=False)
    raw = dist.rsample()
    action = torch.tanh(raw)
    correction = torch.log1p(-action.square())
    log_prob = (dist.log_prob(raw) - correction).sum(-1)
    value = -torch.minimum(action.abs() * 4, limit).sum(-1)
    loss = (0.2 * log_prob - value).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
