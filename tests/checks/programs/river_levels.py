import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(1)

series = torch.randn(400, 10, 3).cumsum(1) * 0.3
target = series[:, -1, :1] + 0.05 * torch.randn(400, 1)


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 20)
        self.head = nn.Linear(20, 1)

    def forward(self, x):
        batch, steps, _ = x.shape
        out, _ = self.lstm(x.view(steps, batch, -1))
        return self.head(out[-1])


model = Forecaster()
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(50):
    rows = torch.randint(400, (16,))
    loss = F.mse_loss(model(series[rows]), target[rows])
    opt.zero_grad()
    loss.backward()
    opt.step()
print("loss", loss.item())
