import torch
from torch import nn

torch.manual_seed(208)
query_net, key_net = nn.Linear(6, 4), nn.Linear(6, 4, bias=False).requires_grad_(False)
opt = torch.optim.SGD(query_net.parameters(), lr=0.05)
bank, filled = torch.zeros(24, 4), 0
views = torch.randn(6, 4, 6)
extra = views + 0.1 * torch.randn(6, 4, 6)
extra[2, 1] = 0

for step, x in enumerate(views):
    q = nn.functional.normalize(query_net(x))
    positive = (q * nn.functional.normalize(key_net(x))).sum(1, keepdim=True)
    negative = (q @ bank.clone().T).masked_fill(torch.arange(24) >= filled, float("-inf"))
    loss = -(torch.cat([positive, negative], dim=1) / 0.2).log_softmax(1)[:, 0].mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
    slot = bank.narrow(0, filled, 4)
    slot.copy_(key_net(extra[step]))
    slot /= slot.norm(dim=1, keepdim=True)
    filled += 4
