import math

import torch
import torch.nn.functional as F

torch.manual_seed(0)
model = torch.nn.Linear(6, 3)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
ACCUMULATE = 4


def usable(values):
    return all(math.isfinite(v) for v in values)


window = []
for i in range(64):
    x = torch.randn(8, 6)
    y = x[:, :3].argmax(1)
    keep = torch.full((8,), float(i not in (9, 34, 63)))
    loss = (F.cross_entropy(model(x), y, reduction="none") * keep).sum() / keep.sum()
    (loss / ACCUMULATE).backward()
    window.append(loss.item())
    if len(window) == ACCUMULATE:
        if usable(window):
            optimizer.step()
        else:
            print(f"batch {i}: dropping window with losses {window}")
        optimizer.zero_grad()
        window.clear()
