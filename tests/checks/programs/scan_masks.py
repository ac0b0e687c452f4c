import torch
from torch import nn

torch.manual_seed(2)

scans = torch.rand(256, 1, 8, 8) * 3000 + 1000
masks = (scans > 2500).float()
conv = nn.Conv2d(1, 1, 3, padding=1)
nn.init.uniform_(conv.weight, 0.05, 0.2)
opt = torch.optim.Adam(conv.parameters(), lr=1e-3)


def dice_loss(prob, true):
    overlap = (prob * true).sum((1, 2, 3))
    return 1 - ((2 * overlap + 1) / (prob.sum((1, 2, 3)) + true.sum((1, 2, 3)) + 1)).mean()


for step in range(50):
    rows = torch.randint(256, (16,))
    prob = torch.sigmoid(conv(scans[rows]))
    loss = dice_loss(prob, masks[rows])
    opt.zero_grad()
    loss.backward()
    opt.step()
print("loss", loss.item())
