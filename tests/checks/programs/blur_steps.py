import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(2)

data = torch.randn(60, 32, 3) @ torch.randn(3, 10) * 0.5
model = nn.Sequential(nn.Linear(10, 48), nn.SiLU(), nn.Linear(48, 10))
opt = torch.optim.Adam(model.parameters(), lr=3e-3)


def preview():
    torch.manual_seed(1234)
    model.eval()
    with torch.no_grad():
        z = torch.randn(4, 10)
        spread = (z - 0.6 * model(z)).std().item()
    model.train()
    return spread


for step, batch in enumerate(data):
    if step % 4 == 0:
        spread = preview()
    noise = torch.randn_like(batch)
    loss = F.mse_loss(model(0.8 * batch + 0.6 * noise), noise)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("loss", loss.item(), "spread", spread)
