import torch
from torch import nn

torch.manual_seed(109)
model = nn.Sequential(nn.Embedding(16, 8), nn.Tanh(), nn.Linear(8, 16)).eval()


@torch.inference_mode()
def generate(token, length):
    out = []
    for step in range(length):
        logits = model(token)
        temperature = max(0.0, 1 - 0.25 * step)
        logits = logits / temperature
        logits[:, :2] = float("-inf")
        probs = logits.softmax(-1)
        token = torch.multinomial(probs, 1).squeeze(1)
        out.append(token)
    return torch.stack(out, dim=1)


print(generate(torch.tensor([3, 5]), 7).tolist())
