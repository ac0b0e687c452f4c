import torch
from torch import nn

torch.manual_seed(209)
model = nn.Linear(4, 1)
opt = torch.optim.Adam(model.parameters(), lr=1e-2, foreach=True)
data = torch.randn(6, 8, 4)
data[2, 3, 1] = 1e24

for step, x in enumerate(data):
    loss = nn.functional.l1_loss(model(x), x[:, :1])
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4g}")

noise = opt.state[model.weight]["exp_avg_sq"].sqrt().mean()
print(f"gradient noise {noise.item():.4g}")
