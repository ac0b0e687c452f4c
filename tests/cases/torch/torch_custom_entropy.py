import torch
from torch import nn

torch.manual_seed(130)


class Entropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, p):
        log_p = p.log()
        ctx.save_for_backward(p, log_p)
        return -(p * log_p).nansum(-1)

    @staticmethod
    def backward(ctx, grad):
        p, log_p = ctx.saved_tensors
        full = -grad[:, None] * (log_p + 1)
        return torch.where(p > 0, full, 0)


gate = nn.Linear(6, 5)
opt = torch.optim.SGD(gate.parameters(), lr=0.1)
for step in range(5):
    weights = gate(torch.randn(8, 6)).relu()
    p = weights / (weights.sum(-1, keepdim=True) + 0.1)
    loss = Entropy.apply(p).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
