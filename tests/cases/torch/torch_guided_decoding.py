import torch
from torch import nn

torch.manual_seed(218)
model = nn.Sequential(nn.Embedding(12, 8), nn.Tanh(), nn.Linear(8, 12)).eval()
token, null = torch.tensor(4), torch.tensor(0)

with torch.inference_mode():
    for step in range(6):
        logits = model(torch.stack([token, null]))
        if step >= 3:
            logits[:, 1] = float("-inf")
        conditional, unconditional = logits
        push = conditional - unconditional
        guided = conditional + 1.5 * push
        top, candidates = guided.topk(4)
        gumbel = -torch.empty(4).exponential_().log()
        token = candidates[(top + gumbel).argmax()]
        print(f"step {step} token {token.item()} top {top[0].item():.3f}")
