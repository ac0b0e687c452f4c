import torch
from torch import nn

torch.manual_seed(106)
model = nn.Linear(3, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
raw = torch.rand(6, 16, 4) + 0.5
raw[:, ::5, 1] = 0
raw[:, ::3, 2] = 0
raw[4, 7, 3] = -0.2


def engineer(rows):
    spend, visits, tenure, balance = rows.unbind(1)
    per_visit = spend / visits
    log_tenure = tenure.log()
    root_balance = balance.sqrt()
    table = torch.stack([spend, per_visit, log_tenure, root_balance], dim=1)
    table[:, 1].clamp_(max=5)
    return table


for step, rows in enumerate(raw):
    x = engineer(rows)[:, [0, 1, 3]]
    loss = nn.functional.mse_loss(model(x), rows[:, :1] * 2)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
