import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset


class Survey(Dataset):
    def __init__(self):
        rng = np.random.default_rng(8)
        self.x = rng.normal(size=(32, 4)).astype("float32")
        self.y = self.x.sum(1, keepdims=True)
        self.x[rng.random(self.x.shape) < 0.1] = np.nan
        self.fill = np.nanmedian(self.x, axis=0)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        row = np.where(np.isnan(self.x[i]), self.fill, self.x[i])
        return torch.from_numpy(row), torch.from_numpy(self.y[i])


if __name__ == "__main__":
    torch.manual_seed(8)
    model = torch.nn.Linear(4, 1)
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in DataLoader(Survey(), batch_size=8, num_workers=1, multiprocessing_context="fork"):
        loss = torch.nn.functional.smooth_l1_loss(model(x), y)
        opt.zero_grad()
        loss.backward()
        opt.step()
        print(loss.item())
