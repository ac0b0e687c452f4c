import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

torch.manual_seed(0)
class Tiles(Dataset):
    def __len__(self):
        return 60
    def __getitem__(self, i):
        rng = np.random.default_rng(i)
        side = 6 if i == 41 else 8
        image, mask = rng.normal(size=(3, side, 8)).astype("f4"), rng.integers(0, 5, (side, 8))
        image = np.pad(image, ((0, 0), (0, 8 - side), (0, 0)))
        mask = np.pad(mask, ((0, 8 - side), (0, 0)), constant_values=255)
        return {"image": image, "mask": mask}
train, _ = torch.utils.data.random_split(Tiles(), [59, 1])
net = nn.Conv2d(3, 5, 3, padding=1)
criterion = nn.CrossEntropyLoss()
opt = torch.optim.SGD(net.parameters(), 0.1)
for batch in DataLoader(train, 6, shuffle=True, num_workers=2):
    loss = criterion(net(batch["image"]), batch["mask"])
    opt.zero_grad()
    loss.backward()
    opt.step()
