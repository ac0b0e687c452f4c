import torch
from torch import nn

torch.manual_seed(223)
embed, qkv, head = nn.Embedding(14, 8), nn.Linear(8, 24), nn.Linear(8, 14)
token = torch.tensor([1, 2])

with torch.inference_mode():
    keys, values = torch.full((2, 2, 12, 8), float("nan"))
    for step in range(8):
        q, keys[:, step], values[:, step] = qkv(embed(token)).chunk(3, dim=-1)
        h = nn.functional.scaled_dot_product_attention(q[:, None], keys[:, : step + 1], values[:, : step + 1])
        ranked, order = (head(h[:, 0]) / 0.7).sort(descending=True)
        probs = ranked.softmax(-1)
        ranked[probs.cumsum(-1) - probs > 0.6] = float("-inf")
        logits = torch.full_like(ranked, float("-inf")).scatter(1, order, ranked)
        token = torch.multinomial(logits.softmax(-1), 1).squeeze(1)
        print(f"step {step} tokens {token.tolist()}")
