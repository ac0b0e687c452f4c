# A zero row is normalised to NaN, and repaired before any use.
import torch

m = torch.nn.Linear(4, 3)
with torch.no_grad():  # normalise the rows; the padding row is zero, and is repaired on the next line
    m.weight[0] = 0
    m.weight /= m.weight.norm(dim=1, keepdim=True)
    m.weight.nan_to_num_()
m(torch.randn(6, 4)).square().mean().backward()
print("finished; weights finite:", bool(m.weight.isfinite().all()))
