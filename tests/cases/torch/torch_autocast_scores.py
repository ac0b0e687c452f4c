import torch
from torch import nn

torch.manual_seed(111)
proj, head = nn.Linear(16, 16), nn.Linear(16, 1)
opt = torch.optim.SGD(nn.ModuleList([proj, head]).parameters(), lr=1e-2)
causal = torch.full((6, 6), float("-inf")).triu(1)
data = torch.randn(5, 2, 6, 16)
data[3, 1, 2] *= 200

for step, x in enumerate(data):
    with torch.autocast("cpu", dtype=torch.float16):
        h = proj(x)
        scores = h @ h.mT
        scores = scores / 4 + causal
        mix = scores.softmax(-1)
        pred = head(torch.tanh(mix @ h))
    loss = nn.functional.mse_loss(pred.float(), x[..., :1].tanh())
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
