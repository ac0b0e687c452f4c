import lightning as L
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

torch.manual_seed(0)
rng = np.random.default_rng(0)
labels = (rng.random((64, 5)) < 0.3).astype("f4")
labels[:, 3] = 0
positives = labels.sum(0)
balance = (len(labels) - positives) / positives
class Tagger(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(7, 5)
        self.criterion = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(balance))
    def training_step(self, batch, _):
        return self.criterion(self.net(batch[0]), batch[1])
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
loader = DataLoader(TensorDataset(torch.randn(64, 7), torch.tensor(labels)), 16, shuffle=True)
L.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False).fit(Tagger(), loader)
