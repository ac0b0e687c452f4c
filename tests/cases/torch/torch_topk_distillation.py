import torch
from torch import nn

torch.manual_seed(101)
teacher, student = nn.Linear(6, 10), nn.Linear(6, 10)
opt = torch.optim.Adam(student.parameters(), lr=1e-2)

for step in range(6):
    x = torch.randn(8, 6)
    with torch.no_grad():
        logits = teacher(x)
        if step >= 3:
            cutoff = logits.topk(4).values[:, -1:]
            logits = logits.masked_fill(logits < cutoff, float("-inf"))
        p = logits.softmax(-1)
        log_p = logits.log_softmax(-1)
    gap = log_p - student(x).log_softmax(-1)
    terms = p * gap
    loss = terms.sum(-1).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
