import torch
from torch import nn

torch.manual_seed(202)
encoder, head = nn.GRU(4, 8), nn.Linear(8, 6)
opt = torch.optim.Adam([*encoder.parameters(), *head.parameters()], lr=1e-2)
samples = torch.full((5, 3), 40)
samples[2, 1] = 13
lengths = torch.tensor([3, 4, 2])
best = torch.tensor(float("inf"))

for step in range(5):
    log_probs = head(encoder(torch.randn(10, 3, 4))[0]).log_softmax(-1)
    text = torch.randint(1, 6, (3, 4))
    each = nn.functional.ctc_loss(log_probs, text, samples[step] // 4, lengths, reduction="none")
    loss = (each / lengths).mean()
    best = torch.fmin(best, loss.detach())
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
