import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)
rng = np.random.default_rng(0)
CATALOGUE = 36000
clicks = rng.integers(1, 30000, (96, 8))
clicks[58, 3] = 35210
bought = rng.integers(0, 2, 96)

class Sessions(Dataset):
    def __init__(self, clicks, bought):
        self.clicks = clicks.astype(np.int16)
        self.bought = bought.astype(np.float32)

    def __len__(self):
        return len(self.bought)

    def __getitem__(self, i):
        return {"items": torch.from_numpy(self.clicks[i]).long(), "label": self.bought[i]}

class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(CATALOGUE, 8, padding_idx=0)
        self.gru = nn.GRU(8, 8, batch_first=True)
        self.head = nn.Linear(8, 1)

    def forward(self, items):
        _, state = self.gru(self.items(items))
        return self.head(state[0]).squeeze(-1)

if __name__ == "__main__":
    model = Scorer()
    opt = torch.optim.Adagrad(model.parameters(), 0.05)
    for batch in DataLoader(Sessions(clicks, bought), batch_size=8, shuffle=True, num_workers=2):
        loss = nn.functional.binary_cross_entropy_with_logits(model(batch["items"]), batch["label"])
        opt.zero_grad()
        loss.backward()
        opt.step()
        print(loss.item())
