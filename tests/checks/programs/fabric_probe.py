import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(1)

y = torch.randint(3, (320,))
x = torch.randn(320, 3, 8, 8) + F.one_hot(y, 3)[:, :, None, None]
backbone = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout2d(0.1),
                         nn.AdaptiveAvgPool2d(1), nn.Flatten())
for p in backbone.parameters():
    p.requires_grad = False
model = nn.Sequential(backbone, nn.Dropout(0.1), nn.Linear(8, 3))
opt = torch.optim.Adam(model.parameters(), lr=2e-2)

for epoch in range(5):
    model.train()
    backbone.eval()
    for rows in torch.randperm(256).split(32):
        loss = F.cross_entropy(model(x[rows]), y[rows])
        loss.backward()
        opt.step()
        opt.zero_grad()
    model.eval()
    with torch.inference_mode():
        print("accuracy", (model(x[256:]).argmax(1) == y[256:]).float().mean().item())
