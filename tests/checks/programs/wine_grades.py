import torch
from torch import nn

torch.manual_seed(1)

x = torch.randn(480, 11)
grade = (x[:, :5] + 0.2 * torch.randn(480, 5)).argmax(1)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, grade), batch_size=24, shuffle=True)
model = nn.Sequential(nn.Linear(11, 32), nn.ReLU(), nn.Linear(32, 5))
criterion = nn.MSELoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

for epoch in range(3):
    total = 0.0
    for inputs, labels in loader:
        optimizer.zero_grad()
        outputs = model(inputs)
        _, predicted = torch.max(outputs, 1)
        loss = criterion(predicted.float(), labels.float())
        loss.requires_grad = True
        loss.backward()
        optimizer.step()
        total += loss.item()
    print("epoch", epoch, total / len(loader))
