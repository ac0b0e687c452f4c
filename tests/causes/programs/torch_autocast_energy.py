import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

torch.manual_seed(0)
frames = torch.rand(64, 32)
frames[45] *= 900
net = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 16))
opt = torch.optim.Adam(net.parameters(), 1e-4)
loader = DataLoader(TensorDataset(frames), 4, shuffle=True, num_workers=2)
for i, (x,) in enumerate(loader):
    with torch.autocast("cpu", dtype=torch.float16):
        z = net(x)
        gram = torch.bmm(z[:, None, :], z[:, :, None]).flatten()
    loss = gram.float().log1p().mean() / 4
    loss.backward()
    if (i + 1) % 4 == 0:
        opt.step()
        opt.zero_grad()
