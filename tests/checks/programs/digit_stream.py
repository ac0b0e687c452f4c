import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(1)

tokens = (torch.randint(12, (256, 1)) + torch.arange(9)) % 12
net = nn.ModuleDict({"embed": nn.Embedding(12, 16), "qkv": nn.Linear(16, 48), "out": nn.Linear(16, 12)})
future = torch.ones(8, 8, dtype=torch.bool).triu(1)
opt = torch.optim.AdamW(net.parameters(), lr=1e-2)


def forward(ids):
    b, t = ids.shape
    h = net["embed"](ids)
    q, k, v = net["qkv"](h).view(b, t, 3, 2, 8).permute(2, 0, 3, 1, 4)
    weights = (q @ k.transpose(-1, -2) / 8 ** 0.5).masked_fill(future, float("-inf")).softmax(-1)
    return net["out"](h + (weights @ v).transpose(1, 2).reshape(b, t, 16))


for step in range(90):
    batch = tokens[torch.randint(256, (8,))]
    with torch.autocast("cpu", dtype=torch.bfloat16):
        logits = forward(batch[:, :-1])
    loss = F.cross_entropy(logits.float().reshape(-1, 12), batch[:, 1:].reshape(-1)) / 3
    loss.backward()
    if step % 3 == 2:
        opt.step()
        opt.zero_grad(set_to_none=False)
print("loss", loss.item() * 3)
