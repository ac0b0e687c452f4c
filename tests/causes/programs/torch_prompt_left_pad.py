import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

torch.manual_seed(0)
prompts = [torch.randint(1, 50, (8,)) for _ in range(40)]
prompts[29] = prompts[29][:6]
def collate(items):
    return torch.stack([F.pad(p, (8 - len(p), 0)) for p in items])
emb, attn, head = nn.Embedding(50, 16), nn.MultiheadAttention(16, 2, batch_first=True), nn.Linear(16, 50)
opt = torch.optim.AdamW(nn.ModuleList([emb, attn, head]).parameters(), 1e-3)
future = torch.ones(8, 8, dtype=torch.bool).triu(1)
for ids in DataLoader(prompts, 4, shuffle=True, collate_fn=collate):
    is_pad = ids == 0
    h = emb(ids)
    h, weights = attn(h, h, h, attn_mask=future, key_padding_mask=is_pad)
    loss = F.cross_entropy(head(h)[:, :-1].transpose(1, 2), ids[:, 1:], ignore_index=0)
    opt.zero_grad()
    loss.backward()
    opt.step()
