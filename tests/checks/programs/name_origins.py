import torch
from torch import nn

torch.manual_seed(2)

origin = torch.randint(6, (480,))
letters = torch.randn(6, 26)[origin] + 1.2 * torch.randn(480, 26)
model = nn.Sequential(
    nn.Linear(26, 40),
    nn.ReLU(),
    nn.Linear(40, 6),
    nn.LogSoftmax(dim=0),
)
criterion = nn.NLLLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for epoch in range(4):
    for rows in torch.randperm(480).split(32):
        optimizer.zero_grad()
        output = model(letters[rows])
        loss = criterion(output, origin[rows])
        loss.backward()
        optimizer.step()
    print("epoch", epoch, loss.item())
