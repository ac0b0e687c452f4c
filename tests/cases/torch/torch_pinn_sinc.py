import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(1, 24), nn.Tanh(), nn.Linear(24, 1))
opt = torch.optim.Adam(net.parameters(), lr=1e-2)


def field(x):
    envelope = torch.sinc(x)
    return envelope * net(x)


def derivative(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


for step in range(12):
    x = torch.linspace(-1, 1, 32 if step < 3 else 65)[:, None].requires_grad_()
    u = field(x)
    u_x = derivative(u, x)
    u_xx = derivative(u_x, x)
    loss = (u_xx + 4 * u - torch.cos(x)).square().mean()
    opt.zero_grad()
    loss.backward()
    for p in net.parameters():
        torch.nan_to_num_(p.grad, nan=0.0, posinf=0.0, neginf=0.0)
    opt.step()
    with torch.no_grad():
        print(step, "u(0.5) =", field(torch.tensor([[0.5]])).item(), "grad", net[0].weight.grad.norm().item())
