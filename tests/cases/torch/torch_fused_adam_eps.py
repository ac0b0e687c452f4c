import torch
from torch import nn

torch.manual_seed(107)
config = {"lr": 1e-2, "betas": (0.9, 0.95), "eps": 0.0}
model = nn.Sequential(nn.EmbeddingBag(24, 6), nn.Linear(6, 2))
opt = torch.optim.AdamW(model.parameters(), fused=True, **config)
best = torch.tensor(float("inf"))

for step in range(6):
    vocab = 8 if step < 3 else 24
    tokens = torch.randint(0, vocab, (16, 5))
    loss = nn.functional.cross_entropy(model(tokens), tokens[:, 0] % 2)
    opt.zero_grad()
    loss.backward()
    opt.step()
    best = torch.minimum(best, loss.detach())
    print(f"step {step} loss {loss.item():.4f}")
