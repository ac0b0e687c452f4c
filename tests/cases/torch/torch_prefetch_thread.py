import queue
import threading

import torch
from torch import nn

torch.manual_seed(114)
images = torch.rand(7, 4, 16)
images[4, 1] = 0.5
batches = queue.Queue(maxsize=2)


def prefetch():
    for batch in images:
        low, high = batch.aminmax(dim=1, keepdim=True)
        scaled = (batch - low) / (high - low)
        batches.put(scaled * 2 - 1)
    batches.put(None)


model = nn.Sequential(nn.Linear(16, 4), nn.Tanh(), nn.Linear(4, 16))
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
threading.Thread(target=prefetch, daemon=True).start()
for step, x in enumerate(iter(batches.get, None)):
    loss = nn.functional.mse_loss(model(x), x)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
