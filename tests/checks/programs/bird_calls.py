import torch
from torch import nn

torch.manual_seed(1)

y = torch.randint(4, (384,))
t = torch.linspace(0, 6.28, 40)
x = (torch.sin(t * (y[:, None] + 1)) + 0.3 * torch.randn(384, 40)).unsqueeze(1)
model = nn.Sequential(nn.Conv1d(1, 6, 5), nn.ReLU(), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(108, 4))
opt = torch.optim.AdamW(model.parameters(), lr=3e-3)
loss_fn = nn.CrossEntropyLoss()

for epoch in range(4):
    model.train()
    for rows in torch.randperm(320).split(32):
        loss = loss_fn(model(x[rows]), y[rows])
        loss.backward()
        opt.zero_grad()
        opt.step()
    model.eval()
    with torch.no_grad():
        print("valid", loss_fn(model(x[320:]), y[320:]).item())
