"""A Lightning model with validation and checkpoints. With `bug`, its penalty has a singular gradient."""

import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 1))

    def training_step(self, batch, index):
        x, y = batch
        error = self.net(x) - y
        loss = error.square().mean()
        if sys.argv[1:] == ["bug"] and self.global_step == 5:
            loss = loss + (error - error.detach()).square().sum().sqrt()  # planted
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", nn.functional.mse_loss(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


lightning.seed_everything(0)
x = torch.randn(32, 4)
data = DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), batch_size=8)
callbacks = [
    lightning.pytorch.callbacks.ModelCheckpoint(monitor="val_loss"),
    lightning.pytorch.callbacks.EarlyStopping("val_loss"),
]
trainer = lightning.Trainer(
    max_epochs=2, accelerator="cpu", callbacks=callbacks, gradient_clip_val=1.0, num_sanity_val_steps=0
)
trainer.fit(Regressor(), data, data)
print("result", trainer.callback_metrics["val_loss"].item().hex())
