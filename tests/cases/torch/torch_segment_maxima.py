import torch
from torch import nn

torch.manual_seed(234)
point, head = nn.Linear(3, 6), nn.Linear(6, 5)
opt = torch.optim.Adam([*point.parameters(), *head.parameters()], lr=1e-2)
labels = torch.arange(8) % 3

for step in range(5):
    voxel = torch.randint(0, 6, (20, 1)).expand(-1, 6)
    pooled = torch.full((8, 6), float("-inf")).scatter_reduce(0, voxel, point(torch.randn(20, 3)), "amax")
    logits = head(pooled.masked_fill(pooled.isneginf(), 0))
    loss = nn.functional.cross_entropy(logits, labels)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
    hits = torch.bincount(labels, (logits.argmax(1) == labels).float(), minlength=5)
    accuracy = hits / torch.bincount(labels, minlength=5)
    print(f"balanced accuracy {accuracy.nanmean().item():.3f}")
