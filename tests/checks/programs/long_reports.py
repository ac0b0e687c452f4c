import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(2)

x = torch.randn(960, 18)
y = x[:, :3].argmax(1)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=8, shuffle=True)
model = nn.Sequential(nn.Linear(18, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 3))
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
every = 4

for i, (inputs, labels) in enumerate(loader):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(inputs), labels) / every
    loss.backward()
    if (i + 1) % every == 0:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

model.eval()
with torch.no_grad():
    print("accuracy", (model(x).argmax(1) == y).float().mean().item())
