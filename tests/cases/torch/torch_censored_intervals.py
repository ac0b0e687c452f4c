import torch
from torch import nn

torch.manual_seed(232)
model = nn.Linear(4, 1)
opt = torch.optim.Adam(model.parameters(), lr=5e-2, fused=True)
edges = torch.tensor([float("-inf"), -1.0, 0.0, 1.0, float("inf")])

for step in range(6):
    x = torch.randn(16, 4)
    grade = torch.bucketize(x.sum(1), edges) - 1
    location = model(x).squeeze(1)
    upper = torch.sigmoid(edges[grade + 1] - location)
    lower = torch.sigmoid(edges[grade] - location)
    loss = -(upper - lower).clamp_min(1e-8).log().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
