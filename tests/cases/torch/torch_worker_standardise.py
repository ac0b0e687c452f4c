import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(115)


class Signals(Dataset):
    def __init__(self):
        self.rows = torch.randn(24, 10)
        self.rows[13] = 2.0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, i):
        row = self.rows[i]
        return (row - row.mean()) / row.std(), i % 2


if __name__ == "__main__":
    model = nn.Linear(10, 2)
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, (x, y) in enumerate(DataLoader(Signals(), batch_size=4, num_workers=1)):
        loss = nn.functional.cross_entropy(model(x), y)
        opt.zero_grad()
        loss.backward()
        opt.step()
        print(f"step {step} loss {loss.item():.4f}")
