# One batch is skipped after its backward pass.
import torch

m = torch.nn.Linear(4, 3)
opt = torch.optim.AdamW(m.parameters())
for step in range(10):
    y = torch.full((2,), -100 if step == 4 else 1)
    opt.zero_grad()
    loss = torch.nn.functional.cross_entropy(m(torch.randn(2, 4)), y)
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(m.parameters(), 1.0)
    if not (torch.isfinite(loss) and torch.isfinite(norm)):
        continue
    opt.step()
print("finished; weights finite:", bool(m.weight.isfinite().all()))
