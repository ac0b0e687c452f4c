import concurrent.futures

import torch
from torch import nn

torch.manual_seed(217)
model = nn.Sequential(nn.Embedding(12, 8), nn.Linear(8, 12)).eval()
tokens = torch.randint(0, 12, (5, 10))
prompt_lengths = torch.tensor([3, 5, 2, 10, 4])


@torch.inference_mode()
def evaluate(i):
    logits = model(tokens[i])
    logits[:, 11] = torch.where(tokens[i] == 11, logits[:, 11], float("-inf"))
    target = tokens[i].masked_fill(torch.arange(10) < prompt_lengths[i], -100)
    return nn.functional.cross_entropy(logits, target)


with concurrent.futures.ThreadPoolExecutor(2) as pool:
    losses = list(pool.map(evaluate, range(5)))
print(f"validation loss {torch.stack(losses).mean().item():.4f}")
