import numpy as np
import torch
from torch import nn

torch.manual_seed(117)
model = nn.Linear(5, 3)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
smoothed = np.full(3, 0.5, dtype=np.float32)
labels = (torch.arange(72) % 3).view(6, 12)
labels[3] %= 2

for step, y in enumerate(labels):
    logits = model(torch.randn(12, 5) + y[:, None])
    weight = torch.from_numpy(1.5 - smoothed)
    loss = nn.functional.cross_entropy(logits, y, weight=weight)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
    hits = torch.bincount(y, (logits.argmax(1) == y).float(), minlength=3)
    recall = hits / torch.bincount(y, minlength=3)
    smoothed = 0.9 * smoothed + 0.1 * recall.numpy()
