import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(226)
qkv = nn.Linear(6, 18)
opt = torch.optim.SGD(qkv.parameters(), lr=0.05)
causal = torch.full((8, 8), float("-inf")).triu(1)


def attend(x):
    q, k, v = qkv(x).chunk(3, dim=-1)
    peak, total, out = torch.full((8, 1), float("-inf")), torch.zeros(8, 1), torch.zeros(8, 6)
    for lo in range(0, 8, 2):
        scores = q @ k[lo : lo + 2].T + causal[:, lo : lo + 2]
        new_peak = torch.maximum(peak, scores.detach().amax(1, keepdim=True))
        shrink, weights = (peak - new_peak).exp(), (scores - new_peak).exp()
        total = total * shrink + weights.sum(1, keepdim=True)
        out = out * shrink + weights @ v[lo : lo + 2]
        peak = new_peak
    return out / total


for step in range(4):
    x = torch.randn(8, 6)
    loss = nn.functional.mse_loss(checkpoint(attend, x, use_reentrant=False), x)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
