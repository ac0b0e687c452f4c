import torch
from torch import nn

torch.manual_seed(220)
critic = nn.Linear(2, 1)
opt = torch.optim.Adam(critic.parameters(), lr=1e-2)
clock = torch.rand(5, 9).add(0.1).cumsum(1)
clock[2, 5] = clock[2, 4]

for step in range(5):
    position = torch.rand(9).cumsum(0)
    speed = position.diff() / clock[step].diff()
    running, returns = 0.0, []
    for reward in reversed(speed.tolist()):
        running = reward + 0.9 * running
        returns.insert(0, running)
    target = torch.tensor(returns)
    value = critic(torch.stack([position[:-1], clock[step, :-1]], dim=1)).squeeze(1)
    loss = nn.functional.mse_loss(value, target)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
