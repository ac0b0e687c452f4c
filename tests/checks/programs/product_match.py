import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(2)

label = torch.randint(5, (512,))
ids = label[:, None] * 8 + torch.randint(20, (512, 7))


class Matcher(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(60, 14)
        self.mix = nn.Linear(14, 20)
        self.head = nn.Linear(20, 5)

    @torch.no_grad()
    def encode(self, ids):
        return torch.tanh(self.mix(self.embed(ids).mean(1)))

    def forward(self, ids):
        return self.head(self.encode(ids))


model = Matcher()
opt = torch.optim.AdamW([{"params": [*model.embed.parameters(), *model.mix.parameters()], "lr": 3e-3},
                         {"params": model.head.parameters(), "lr": 1e-2}])
for step in range(60):
    rows = torch.randint(512, (32,))
    loss = F.cross_entropy(model(ids[rows]), label[rows])
    loss.backward()
    opt.step()
    opt.zero_grad()
print("loss", loss.item())
