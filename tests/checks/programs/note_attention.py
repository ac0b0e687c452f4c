import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self, p=0.3):
        super().__init__()
        self.p = p
        self.qkv, self.out = nn.Linear(16, 48, bias=False), nn.Linear(16, 16)

    def forward(self, x):
        b, t, d = x.shape
        q, k, v = self.qkv(x).view(b, t, 3, 4, 4).permute(2, 0, 3, 1, 4)
        a = F.scaled_dot_product_attention(q, k, v, dropout_p=self.p, is_causal=True)
        return x + self.out(a.transpose(1, 2).reshape(b, t, d))


def batch():
    s = (torch.randint(12, (16, 1)) + torch.arange(9)) % 12
    return s[:, :-1], s[:, 1:]


model = nn.Sequential(nn.Embedding(12, 16), Block(), nn.LayerNorm(16), nn.Linear(16, 12))
opt = torch.optim.AdamW(model.parameters(), 5e-3)
for step in range(50):
    x, y = batch()
    loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten())
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step % 10 == 9:
        model.eval()
        with torch.inference_mode():
            x, y = batch()
            print(step, F.cross_entropy(model(x).flatten(0, 1), y.flatten()).item())
        model.train()
