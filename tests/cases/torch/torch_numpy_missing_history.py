import numpy as np
import torch
from torch import nn

torch.manual_seed(231)
rng = np.random.default_rng(3)
features = rng.normal(size=(5, 12, 4)).astype(np.float32)
targets = features[..., :2].copy()
targets[rng.random(targets.shape) < 0.25] = np.nan
model = nn.Linear(4, 2)
opt = torch.optim.Adagrad(model.parameters(), lr=0.1)
residuals = []

for step in range(5):
    y = torch.from_numpy(targets[step])
    pred = model(torch.from_numpy(features[step]))
    loss = ((pred - y.nan_to_num()).square() * y.isfinite()).sum() / y.isfinite().sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
    residuals.append((pred.detach() - y).numpy())
print(f"mean absolute error {np.nanmean(np.abs(residuals)):.4f}")
