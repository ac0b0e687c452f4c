import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)


class Acoustic(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Conv1d(8, 16, 3, padding=1)
        self.rnn = nn.LSTM(16, 16)
        self.out = nn.Linear(16, 8)
        self.norm = nn.LogSoftmax(dim=1)

    def forward(self, x):
        h = F.gelu(self.front(x)).permute(2, 0, 1)
        return self.norm(self.out(self.rnn(h)[0]))


model = Acoustic()
opt = torch.optim.Adam(model.parameters(), 1e-2)
for step in range(50):
    x = torch.randn(8, 8, 8)
    y = x.argmax(1).t()
    scores = model(x)
    loss = F.nll_loss(scores.flatten(0, 1), y.flatten())
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
