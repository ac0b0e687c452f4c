import torch
from torch import nn

torch.manual_seed(110)
model = nn.Sequential(nn.Embedding(10, 8), nn.GELU(), nn.Linear(8, 10)).eval()
grammar = torch.full((10,), float("-inf"))
grammar[[2, 3, 5, 7]] = 0
used = torch.zeros(10, dtype=torch.bool)
token = torch.tensor(1)

with torch.no_grad():
    for step in range(6):
        logits = model(token) + grammar
        logits = logits.masked_fill(used, float("-inf"))
        log_probs = logits.log_softmax(-1)
        token = log_probs.argmax()
        used[token] = True
        print(f"step {step} token {token.item()} score {log_probs[token].item():.3f}")
