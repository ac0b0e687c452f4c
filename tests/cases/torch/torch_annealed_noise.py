import math

import torch

torch.manual_seed(10)
model = torch.nn.Linear(4, 4)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
variance = 0.105 - 0.01 * torch.arange(40)
updates = 0
for t in range(40):
    clean = torch.randn(8, 4)
    sigma = variance[t].sqrt()
    loss = (model(clean + sigma * torch.randn(8, 4)) - clean).square().mean()
    if math.isnan(loss.item()):
        continue
    opt.zero_grad()
    loss.backward()
    opt.step()
    updates += 1
print("updates", updates)
