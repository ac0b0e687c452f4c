import torch
from torch import nn

torch.manual_seed(136)
qkv, head = nn.Linear(8, 24).bfloat16(), nn.Linear(8, 3).bfloat16()


@torch.inference_mode()
def classify(x, lengths):
    real = torch.arange(6) < lengths[:, None]
    q, k, v = qkv(x).chunk(3, dim=-1)
    scores = (q @ k.mT).masked_fill(~(real[:, :, None] & real[:, None]), float("-inf"))
    h = scores.softmax(-1) @ v
    h.masked_fill_(~real[..., None], 0)
    return head(h.sum(1) / lengths[:, None])


for step in range(4):
    logits = classify(torch.randn(4, 6, 8).bfloat16(), torch.randint(1, 6, (4,)))
    print(f"step {step} classes {logits.argmax(-1).tolist()} top {logits.max().item():.3f}")
