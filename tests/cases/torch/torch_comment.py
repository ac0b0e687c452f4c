# Bad data, beside a comment that mentions NaN.
import torch

rows = [1.0, float("nan"), 2.0]
w = torch.ones(3, requires_grad=True)
x = torch.tensor(rows)  # TODO: why is the loss NaN?
(w * x).sum().backward()
