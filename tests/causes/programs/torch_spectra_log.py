import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

torch.manual_seed(0)
rng = np.random.default_rng(0)
counts = rng.poisson(200, (50, 12)).astype("f4")
counts[13, 4] = 3
class Spectra(Dataset):
    def __len__(self):
        return len(counts)
    def __getitem__(self, i):
        corrected = counts[i] - 10.0
        return np.log(corrected), np.float32(i % 2)
def collate(items):
    items = sorted(items, key=lambda item: item[1])
    return torch.tensor(np.stack([a for a, _ in items])), torch.tensor([b for _, b in items])
net = nn.Sequential(nn.LayerNorm(12), nn.Linear(12, 1))
opt = torch.optim.Adam(net.parameters())
for x, y in DataLoader(Spectra(), 10, shuffle=True, num_workers=2, collate_fn=collate, persistent_workers=True):
    loss = F.binary_cross_entropy_with_logits(net(x)[:, 0], y)
    opt.zero_grad()
    loss.backward()
    opt.step()
