import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

torch.manual_seed(0)
queries, passages = torch.randn(48, 1, 3, 8), torch.randn(48, 1, 5, 8)
relevance = torch.rand(48, 5) * 0.5 + 0.4
relevance[31] = 0.1
proj = nn.Linear(8, 8, bias=False)
opt = torch.optim.Adam(proj.parameters(), 1e-3)
train = Subset(TensorDataset(queries, passages, relevance), range(8, 48))
for q, mem, score in DataLoader(train, 8, shuffle=True):
    allowed = score > 0.3
    read = F.scaled_dot_product_attention(proj(q), mem, mem, attn_mask=allowed[:, None, None, :])
    length = read.square().sum(-1, keepdim=True).sqrt()
    loss = 1 - (read / length * q).sum(-1).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
