import torch
from torch import nn

torch.manual_seed(222)
table = nn.Embedding(16, 4, sparse=True)
opt = torch.optim.SGD(table.parameters(), lr=0.1)
batches = torch.randint(0, 10, (8, 12))
counts = torch.bincount(torch.cat([batches.flatten(), torch.arange(10)]), minlength=16).float()
batches[4:, 0] = 13


def by_frequency(grad):
    grad = grad.coalesce()
    values = grad.values() / counts[grad.indices()[0], None]
    return torch.sparse_coo_tensor(grad.indices(), values, grad.shape, check_invariants=False)


table.weight.register_hook(by_frequency)
for step, ids in enumerate(batches):
    loss = (table(ids) - 1).square().mean()
    loss.backward()
    if step % 2 == 1:
        opt.step()
        opt.zero_grad()
    print(f"step {step} loss {loss.item():.4f}")
