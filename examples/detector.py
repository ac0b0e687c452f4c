"""A small box detector whose loss turns to NaN. Find out why with: opscope run examples/detector.py"""

import torch
from torch import nn

torch.manual_seed(0)
ANCHOR = 0.25


class BoxHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.regress = nn.Linear(16, 4)

    def forward(self, features, boxes):
        boxes = boxes.clamp(0, 1)  # crop to the image
        centre = (boxes[:, :2] + boxes[:, 2:]) / 2
        extent = boxes[:, 2:] - boxes[:, :2]
        size = torch.log(extent / ANCHOR)
        error = self.regress(features) - torch.cat([centre, size], dim=1)
        return (error.abs() * extent.prod(1, keepdim=True)).mean()


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(8, 16), nn.ReLU())
        self.box_head = BoxHead()

    def forward(self, images, boxes):
        return self.box_head(self.backbone(images), boxes)


model = Detector()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(200):
    corners = torch.rand(32, 2) * 0.8 + torch.randn(32, 2) * 0.085  # random shifts, as augmentation
    loss = model(torch.randn(32, 8), torch.cat([corners, corners + 0.3], dim=1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step:3} loss {loss.item():.4f}")
