import lightning as L
import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

torch.manual_seed(0)
visits = torch.rand(40, 30, 4) * 0.2
visits[22] += 6.0
class Survival(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.rate = nn.Parameter(torch.full((4,), 0.3))
    def training_step(self, batch, _):
        stay = torch.sigmoid(-(batch[0] @ self.rate))
        alive = stay.prod(dim=1)
        return -alive.log().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-4)
loader = DataLoader(Subset(TensorDataset(visits), list(range(39, 7, -1))), 4, shuffle=True)
L.Trainer(max_epochs=1, accumulate_grad_batches=2, logger=False, enable_checkpointing=False, enable_progress_bar=False).fit(Survival(), loader)
