import lightning as L
import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

L.seed_everything(0)
rng = np.random.default_rng(0)
FEATURES = ["length", "replies", "age", "tone"]
tickets = pd.DataFrame(rng.normal(size=(160, 4)), columns=FEATURES)
tickets["week"] = np.arange(160) // 16
tickets["queue"] = np.where(tickets["week"] < 8, rng.choice([0, 1, 2, 4], 160), rng.integers(0, 5, 160))
train = tickets[tickets["week"] < 8]
support = np.bincount(train["queue"], minlength=5)

class Router(L.LightningModule):
    def __init__(self, support, beta=0.99):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 5))
        self.register_buffer("effective", (1 - beta ** torch.tensor(support).float()) / (1 - beta))

    def training_step(self, batch, index):
        x, y = batch
        weight = self.effective.reciprocal()
        weight = 5 * weight / weight.sum()
        loss = nn.functional.cross_entropy(self.net(x), y, weight=weight)
        print(index, loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)

data = TensorDataset(torch.tensor(train[FEATURES].to_numpy("float32")), torch.tensor(train["queue"].to_numpy()))
trainer = L.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
trainer.fit(Router(support), DataLoader(data, batch_size=32, shuffle=True))
