import queue
import threading

import torch
from torch import nn

torch.manual_seed(227)
disparity = torch.rand(5, 2, 1, 6, 6) + 0.2
disparity[torch.rand(5, 2, 1, 6, 6) < 0.25] = 0
ready = queue.Queue()


def load():
    for d in disparity:
        ready.put((d, (0.5 / d).log()))


worker = threading.Thread(target=load)
worker.start()
model = nn.Conv2d(1, 1, 3, padding=1)
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(5):
    image, log_depth = ready.get()
    valid = log_depth.isfinite()
    error = model(image).masked_select(valid) - log_depth.masked_select(valid)
    loss = error.square().mean() - 0.5 * error.mean().square()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
worker.join()
