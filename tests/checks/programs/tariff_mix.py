import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(1)

x = torch.randn(512, 10)
y = (x[:, 0] > 0).long() + 2 * (x[:, 1] > 0).long()
router = nn.Linear(10, 6)
experts = nn.ModuleList(nn.Sequential(nn.Linear(10, 12), nn.GELU(), nn.Linear(12, 4)) for _ in range(6))
opt = torch.optim.Adam([*router.parameters(), *experts.parameters()], lr=5e-3)

for step in range(40):
    rows = torch.randint(512, (24,))
    h = x[rows]
    gates = router(h).softmax(-1)
    weight, chosen = gates.topk(2, dim=-1)
    out = torch.zeros(24, 4)
    for e, expert in enumerate(experts):
        token, slot = torch.where(chosen == e)
        if len(token):
            out = out.index_add(0, token, expert(h[token]) * weight[token, slot, None])
    load = F.one_hot(chosen, 6).float().mean((0, 1))
    loss = F.cross_entropy(out, y[rows]) + 0.06 * (load * gates.mean(0)).sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
print("loss", loss.item())
