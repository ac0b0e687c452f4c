import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 3)
opt = torch.optim.AdamW(model.parameters(), lr=0.01)
total = torch.zeros(())
for step in range(6):
    labels = torch.full((8,), -100) if step == 3 else torch.randint(3, (8,))
    loss = nn.functional.cross_entropy(model(torch.randn(8, 4)), labels)
    loss.backward()
    if torch.isnan(loss):
        total += total / (step + 1)
    else:
        total += loss.detach()
    opt.step()
    opt.zero_grad()
print(total.item())
