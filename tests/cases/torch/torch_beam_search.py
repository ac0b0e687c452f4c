import torch
from torch import nn

torch.manual_seed(123)
model = nn.Sequential(nn.Embedding(9, 8), nn.Tanh(), nn.Linear(8, 9)).eval()
tokens = torch.ones(3, 1, dtype=torch.long)
scores = torch.tensor([0.0, float("-inf"), float("-inf")])

with torch.inference_mode():
    for step in range(6):
        logits = model(tokens[:, -1])
        logits[:, 0] = float("-inf")
        logits.scatter_(1, tokens[:, -2:], float("-inf"))
        candidates = scores[:, None] + logits.log_softmax(-1)
        scores, flat = candidates.flatten().topk(3)
        tokens = torch.cat([tokens[flat // 9], (flat % 9)[:, None]], dim=1)
        print(f"step {step} best {scores[0].item():.3f}")
print(tokens.tolist())
