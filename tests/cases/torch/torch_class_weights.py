import torch

torch.manual_seed(6)
model = torch.nn.Linear(5, 4)
criterion = torch.nn.CrossEntropyLoss(weight=torch.ones(4))
opt = torch.optim.RMSprop(model.parameters(), lr=0.01)
for epoch in range(5):
    x = torch.randn(24, 5)
    y = x[:, :3].argmax(1)
    criterion.weight.copy_(torch.bincount(y, minlength=4) / len(y))
    criterion.weight.reciprocal_()
    criterion.weight.clamp_(max=10.0)
    loss = criterion(model(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(criterion.weight, loss.item())
