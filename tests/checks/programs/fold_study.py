import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.out = nn.GRU(3, 12, batch_first=True), nn.Linear(12, 1)

    def forward(self, x):
        return self.out(F.dropout(self.rnn(x)[0][:, -1], 0.2, self.training)).squeeze(-1)


X = torch.randn(64, 6, 3)
Y = X[:, -2:, 0].sum(1)
for fold in range(4):
    torch.manual_seed(42)
    held = torch.arange(64) % 4 == fold
    model = Net()
    opt = torch.optim.Adam(model.parameters(), 3e-2)
    for epoch in range(15):
        model.train()
        loss = F.mse_loss(model(X[~held]), Y[~held])
        opt.zero_grad()
        loss.backward()
        opt.step()
        model.eval()
        print(fold, epoch, F.mse_loss(model(X[held]), Y[held]).item())
