import torch
from torch import nn

torch.manual_seed(121)
model = nn.Linear(5, 2)
opt = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=True)
x = torch.randn(12, 4, 5)
y = x @ torch.randn(5, 2)
y[5, 1:3, 0] = float("nan")

for step in range(12):
    known = ~y[step].isnan()
    error = model(x[step]) - y[step]
    squared = error.square()
    loss = torch.where(known, squared, 0).sum() / known.sum()
    (loss / 4).backward()
    if step % 4 == 3:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        opt.zero_grad()
    print(f"step {step} loss {loss.item():.4f}")
