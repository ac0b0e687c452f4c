import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(1)

x = torch.randn(448, 15)
y = (x[:, :4].sum(1, keepdim=True) > 0).float()
model = nn.Sequential(nn.Linear(15, 40), nn.BatchNorm1d(40), nn.ReLU(), nn.Dropout(0.3), nn.Linear(40, 1))
opt = torch.optim.Adam(model.parameters(), lr=2e-3)


def validate():
    model.eval()
    with torch.no_grad():
        return F.binary_cross_entropy_with_logits(model(x[320:]), y[320:]).item()


model.train()
for epoch in range(6):
    for rows in torch.randperm(320).split(32):
        logits = model(x[rows])
        loss = F.binary_cross_entropy_with_logits(logits, y[rows])
        opt.zero_grad()
        loss.backward()
        opt.step()
    print("epoch", epoch, validate())
