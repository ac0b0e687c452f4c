import torch
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler

torch.manual_seed(3)
CELL = 5.0
crystals = [{"frac": torch.rand(int(torch.randint(3, 7, ())), 3), "energy": torch.randn(())} for _ in range(50)]
crystals[38]["frac"] = torch.tensor([[0.0, 0.5, 0.5], [0.5, 0.0, 0.5], [0.25, 0.25, 0.25], [1.0, 0.5, 0.5]])

def collate(items):
    pairs, owner, start = [], [], 0
    for k, item in enumerate(items):
        n = len(item["frac"])
        pairs.append(torch.combinations(torch.arange(n)) + start)
        owner += [k] * len(pairs[-1])
        start += n
    return torch.cat([c["frac"] for c in items]), torch.cat(pairs), torch.tensor(owner), torch.stack([c["energy"] for c in items])

def separations(frac, pairs):
    delta = frac[pairs[:, 0]] - frac[pairs[:, 1]]
    delta = delta - delta.round()
    return (delta * CELL).norm(dim=-1, keepdim=True)

class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("waves", torch.arange(1, 7) * torch.pi / CELL)
        self.mlp = nn.Sequential(nn.Linear(6, 16), nn.SiLU(), nn.Linear(16, 1))

    def forward(self, r, owner, count):
        basis = torch.sin(self.waves * r) / r
        return torch.zeros(count).index_add(0, owner, self.mlp(basis).squeeze(-1))

model = Potential()
opt = torch.optim.Adam(model.parameters(), 1e-3)
loader = DataLoader(crystals, batch_size=5, sampler=SubsetRandomSampler(range(10, 50)), collate_fn=collate)
for frac, pairs, owner, energy in loader:
    loss = nn.functional.l1_loss(model(separations(frac, pairs), owner, len(energy)), energy)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(loss.item())
