import numpy as np
import torch

torch.manual_seed(17)
model = torch.nn.Linear(6, 3)
opt = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(4):
    opt.zero_grad()
    model(torch.randn(8, 6)).square().mean().backward()
    opt.step()

weights = model.weight.data.numpy()
np.sqrt(weights, out=weights)
print("compressed", weights.size, "weights")
