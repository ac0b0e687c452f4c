import torch
from torch import nn

torch.manual_seed(212)
model = nn.Linear(3, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
table = torch.zeros(3, 4)
masks = (torch.rand(7, 4, 10) < 0.5).float()
masks[:, :, 0] = 1
masks[1, 2] = masks[4, 1] = 0
guesses = (torch.rand(7, 4, 10) < 0.5).float()
guesses[:, :, 1] = 1
guesses[2, 0] = guesses[4, 1] = 0

for step in range(7):
    mask, guess = masks[step], guesses[step]
    logits = model(torch.randn(4, 10, 3) + guess[..., None]).squeeze(-1)
    each = nn.functional.binary_cross_entropy_with_logits(logits, mask, reduction="none").mean(1)
    loss = (each * (2 - table[2])).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
    overlap = (mask * guess).sum(1)
    table[0] = overlap / guess.sum(1)
    table[2] = 2 * overlap / (mask + guess).sum(1)
    table[1] = overlap / mask.sum(1)
    print("precision, recall", table[:2].nanmean(1).tolist())
