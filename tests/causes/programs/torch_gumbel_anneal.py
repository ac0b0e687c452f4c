import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

torch.manual_seed(0)
class Anneal:
    def __init__(self, start, steps):
        self.start, self.steps = start, steps
    def at(self, step):
        return self.start * max(0.0, 1 - step / self.steps)
config = {"tau": 2.0, "anneal_steps": 12}
schedule = Anneal(config["tau"], config["anneal_steps"])
enc, dec = nn.Linear(10, 6), nn.Linear(6, 10)
opt = torch.optim.Adam([*enc.parameters(), *dec.parameters()], 1e-3)
for step, (x,) in enumerate(DataLoader(TensorDataset(torch.randn(160, 10)), 8)):
    temperature = schedule.at(step)
    code = F.gumbel_softmax(enc(x), tau=temperature)
    loss = F.mse_loss(dec(code), x)
    opt.zero_grad()
    loss.backward()
    opt.step()
