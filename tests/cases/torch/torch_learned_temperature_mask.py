import torch
from torch import nn

torch.manual_seed(221)
encoder = nn.Linear(6, 4)
log_scale = nn.Parameter(torch.tensor(1.0))
opt = torch.optim.AdamW([log_scale, *encoder.parameters()], lr=1e-2)
partner = torch.arange(8).roll(4)
own = torch.eye(8, dtype=torch.bool)

for step in range(4):
    x = torch.randn(4, 6).repeat(2, 1) + 0.1 * torch.randn(8, 6)
    z = nn.functional.normalize(encoder(x))
    similarity = (z @ z.T).masked_fill(own, float("-inf"))
    scale = log_scale.exp()
    logits = similarity * scale
    loss = nn.functional.cross_entropy(logits, partner)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
