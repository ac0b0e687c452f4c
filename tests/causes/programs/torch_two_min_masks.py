import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

torch.manual_seed(0)
tokens = torch.randn(32, 6, 8)
attention_mask = torch.ones(32, 6)
attention_mask[18, :2] = 0
segment = torch.tensor([0, 0, 0, 1, 1, 1])
qkv = nn.Linear(8, 24)
opt = torch.optim.SGD(qkv.parameters(), 0.01)
def build_mask(keep, dtype):
    lowest = torch.finfo(dtype).min
    padding = (1.0 - keep[:, None, :]) * lowest
    padded_query = (1.0 - keep[:, :, None]) * lowest
    future = torch.full((6, 6), lowest).triu(1)
    return padding + padded_query + future
for x, keep in DataLoader(TensorDataset(tokens, attention_mask), 8, shuffle=True):
    q, k, v = qkv(x).chunk(3, -1)
    scores = q @ k.transpose(1, 2) / 8 ** 0.5 + build_mask(keep, x.dtype)
    out = scores.softmax(-1) @ v
    loss = ((out - x).square().mean(-1) * keep).sum() / keep.sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
