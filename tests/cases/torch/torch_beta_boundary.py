import torch
from torch import nn

torch.manual_seed(205)
net = nn.Linear(4, 2)
opt = torch.optim.Adam(net.parameters(), lr=1e-2)
shown = torch.randint(10, 20, (6, 8)).float()
clicked = torch.randint(1, 9, (6, 8)).float()
shown[:, 0] = clicked[:, 0] = 0
clicked[3, 5] = shown[3, 5]

for step in range(6):
    rate = clicked[step] / shown[step]
    seen = shown[step] > 0
    a, b = (nn.functional.softplus(net(torch.randn(8, 4)[seen])) + 1).unbind(1)
    dist = torch.distributions.Beta(a, b, validate_args=False)
    log_prob = dist.log_prob(rate[seen])
    loss = -log_prob.mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
