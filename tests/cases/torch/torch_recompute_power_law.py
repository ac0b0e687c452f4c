import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(103)
gain = nn.Parameter(torch.ones(8))
head = nn.Linear(8, 2)
opt = torch.optim.Adam([gain, *head.parameters()], lr=1e-2)
causal = torch.full((5, 5), float("-inf")).triu(1)
clips = torch.rand(6, 4, 5, 8) + 0.1
clips[3, 2, 3:] = 0


def frontend(spec):
    energy = spec * gain.exp()
    h = energy**0.3
    mix = torch.softmax(h @ h.mT + causal, dim=-1)
    return mix @ h


for step, spec in enumerate(clips):
    h = checkpoint(frontend, spec, use_reentrant=False)
    loss = nn.functional.cross_entropy(head(h.mean(1)), torch.arange(4) % 2)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
