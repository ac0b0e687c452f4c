import torch
from torch import nn

torch.manual_seed(2)
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.Adam(net.parameters(), 1e-2)
readings = torch.randn(60, 10, 4)
readings[12:42] = 0.0
skipped = 0
for batch in readings:
    z = (batch - batch.mean(0)) / batch.std(0)
    loss = nn.functional.mse_loss(net(z).squeeze(1), batch.sum(1))
    net.zero_grad()
    loss.backward()
    total = nn.utils.clip_grad_norm_(net.parameters(), 5.0)
    if total.isnan() or total.isinf():
        skipped += 1
    else:
        opt.step()
print("skipped", skipped, "final", float(loss.detach()))
