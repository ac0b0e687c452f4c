import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

torch.manual_seed(0)
area = torch.rand(128, 1) * 200 + 40
rooms = torch.randint(1, 6, (128, 1)).float()
features, price = torch.cat([area, rooms], 1), area * 3 + rooms * 10
model = nn.Linear(2, 1)
opt = torch.optim.SGD(model.parameters(), lr=1e-3)
for epoch in range(8):
    for x, y in DataLoader(TensorDataset(features, price), 32, shuffle=True):
        loss = F.mse_loss(model(x), y)
        opt.zero_grad()
        loss.backward()
        opt.step()
