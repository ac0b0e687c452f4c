# NumPy writes NaN into the weights, which are then saved.
import io
import numpy as np
import torch

m = torch.nn.Linear(4, 4)
o = torch.optim.SGD(m.parameters(), 0.1)
for _ in range(3):
    o.zero_grad()
    m(torch.randn(5, 4)).square().mean().backward()
    o.step()
w = m.weight.detach().numpy()
w[0] = 0
w /= np.linalg.norm(w, axis=1, keepdims=True)  # 0/0 into the weights
torch.save(m.state_dict(), io.BytesIO())
print("saved; NaN in weights:", np.isnan(w).any())
