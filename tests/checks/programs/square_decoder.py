from torch.utils.checkpoint import checkpoint
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 24, bias=False), nn.Linear(8, 8)
        self.drop = nn.Dropout(0.1)

    def forward(self, x):
        q, k, v = (p.contiguous().view(8, 16, 4).transpose(0, 1) for p in self.qkv(x).chunk(3, -1))
        s = q @ k.transpose(1, 2) / 2 + torch.full((8, 8), float("-inf")).triu(1)
        s = s.clamp(min=torch.finfo(s.dtype).min)
        a = (self.drop(s.softmax(-1)) @ v).transpose(0, 1).contiguous().view(8, 8, 8)
        return x + self.drop(self.out(a))


embed, first, second, head = nn.Embedding(8, 8), Block(), Block(), nn.Linear(8, 8)
opt = torch.optim.AdamW(nn.ModuleList([embed, first, second, head]).parameters(), 1e-2)
for step in range(40):
    ids = torch.randint(8, (8, 8))
    h = checkpoint(first, embed(ids.t()), use_reentrant=True)
    h = checkpoint(second, h, use_reentrant=False)
    loss = F.cross_entropy(head(h).view(-1, 8), ((ids + 1) % 8).t().reshape(-1))
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
