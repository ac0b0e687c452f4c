import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(102)
embed = nn.Embedding(12, 8, padding_idx=0)
up, head = nn.Linear(8, 8, bias=False), nn.Linear(8, 12)
opt = torch.optim.SGD(nn.ModuleList([embed, up, head]).parameters(), lr=0.1)
tokens = torch.randint(1, 12, (5, 4, 6))
tokens[2, 1, 4:] = 0


def block(h):
    u = up(h)
    power = u.pow(2).mean(-1, keepdim=True)
    rms = power.sqrt()
    return h + torch.tanh(u / (rms + 1e-6))


for step, batch in enumerate(tokens):
    h = checkpoint(block, embed(batch), use_reentrant=True)
    loss = nn.functional.cross_entropy(head(h).transpose(1, 2), batch, ignore_index=0)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
