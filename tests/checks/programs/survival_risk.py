import torch
from torch import nn

torch.manual_seed(2)

x = torch.randn(512, 8)
time = -torch.rand(512).clamp(min=1e-3).log() / (x[:, 0] - 0.5 * x[:, 1]).exp()
event = (torch.rand(512) < 0.7).float()
net = nn.Sequential(nn.Linear(8, 20), nn.SELU(), nn.Linear(20, 1, bias=False))
opt = torch.optim.Adam(net.parameters(), lr=5e-3)


def partial_likelihood(risk, t, e):
    gap = risk.squeeze(1) - risk
    at_risk = t >= t.unsqueeze(1)
    return (gap.masked_fill(~at_risk, float("-inf")).logsumexp(1) * e).sum() / e.sum()


for step in range(60):
    rows = torch.randperm(512)[:40]
    loss = partial_likelihood(net(x[rows]), time[rows], event[rows])
    opt.zero_grad()
    loss.backward()
    opt.step()
print("loss", loss.item())
