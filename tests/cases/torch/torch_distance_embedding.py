import torch

torch.manual_seed(1)
table = torch.nn.Embedding(6, 3)
with torch.no_grad():
    table.weight[0].zero_()
radius = torch.tensor([0.0, 1.0, 2.0, 0.5, 1.5, 3.0])
optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
for step in range(120):
    lengths = table(torch.arange(6)).pow(2).sum(-1).sqrt()
    loss = (lengths - radius).pow(2).mean()
    optimizer.zero_grad()
    loss.backward()
    for p in table.parameters():
        p.grad[~torch.isfinite(p.grad)] = 0.0
    optimizer.step()
    if step % 40 == 0:
        print(step, loss.item())
