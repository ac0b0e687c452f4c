import torch
from torch import nn

torch.manual_seed(1)

states = torch.randn(600, 4)
returns = 2 * states[:, 0] - states[:, 2].abs() + 0.1 * torch.randn(600)


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, s):
        return self.net(s)


critic = Critic()
opt = torch.optim.RMSprop(critic.parameters(), lr=3e-3)
for step in range(60):
    rows = torch.randint(600, (48,))
    values = critic(states[rows])
    advantage = returns[rows] - values
    loss = 0.5 * advantage.pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
print("loss", loss.item())
