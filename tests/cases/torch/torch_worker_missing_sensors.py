import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(131)


class Readings(Dataset):
    def __init__(self):
        self.rows = torch.randn(32, 6)
        self.rows[torch.rand(32, 6) < 0.2] = float("nan")

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, i):
        return self.rows[i, :5] * 0.5 + 1, self.rows[i, 5]


if __name__ == "__main__":
    model = nn.Linear(10, 1)
    opt = torch.optim.Adam(model.parameters(), lr=1e-2)
    for step, (x, y) in enumerate(DataLoader(Readings(), batch_size=8, num_workers=1)):
        missing, labelled = x.isnan(), y.isfinite()
        filled = torch.where(missing, x.nanmean(0), x)
        pred = model(torch.cat([filled, missing.float()], dim=1)).squeeze(1)
        loss = nn.functional.huber_loss(pred[labelled], y[labelled])
        opt.zero_grad()
        loss.backward()
        opt.step()
        print(f"step {step} loss {loss.item():.4f}")
