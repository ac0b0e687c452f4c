import torch
from torch import nn

torch.manual_seed(0)

class Standardizer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.count = 0
        self.register_buffer("total", torch.zeros(width))
        self.register_buffer("squares", torch.zeros(width))

    def observe(self, obs):
        self.count += len(obs)
        self.total += obs.sum(0)
        self.squares += obs.square().sum(0)
        self.mean = self.total / self.count
        self.var = self.squares / self.count - self.mean.square()

    def forward(self, obs):
        return ((obs - self.mean) / torch.sqrt(self.var + 1e-6)).clamp(-5, 5)

def telemetry(n):
    velocity = torch.randn(n, 3)
    pressure = 101325 + 35 * torch.randn(n, 1)
    battery = 11.1 + 0.4 * torch.randn(n, 1)
    return torch.cat([velocity, pressure, battery], 1), -0.5 * velocity

scaler = Standardizer(5)
policy = nn.Sequential(scaler, nn.Linear(5, 32), nn.Tanh(), nn.Linear(32, 3))
opt = torch.optim.Adam(policy.parameters(), 3e-3)
for step in range(40):
    obs, expert = telemetry(64)
    scaler.observe(obs)
    loss = nn.functional.mse_loss(policy(obs), expert)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
