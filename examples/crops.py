"""Learns the size of a box in a centre crop. One box lies outside its crop."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)
CROP = 32


class Boxes(Dataset):
    def __init__(self, count):
        left = torch.randint(10, 24, (count, 1))
        self.edges = torch.cat([left, left + torch.randint(4, 12, (count, 1))], 1).float()
        self.edges[137] = torch.tensor([1.0, 6.0])
        self.features = torch.randn(count, 8)

    def __len__(self):
        return len(self.edges)

    def __getitem__(self, index):
        return {"features": self.features[index], "edges": (self.edges[index] - 8).clamp(0, CROP)}


model = nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for number, batch in enumerate(DataLoader(Boxes(400), batch_size=8, shuffle=True), 1):
    width = batch["edges"][:, 1] - batch["edges"][:, 0]
    nn.functional.mse_loss(model(batch["features"])[:, 0], width.log()).backward()
    if number % 4 == 0:
        optimizer.step()
        optimizer.zero_grad()
