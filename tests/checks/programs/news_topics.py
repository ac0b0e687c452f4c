import torch
from torch import nn

torch.manual_seed(1)

topic = torch.randint(6, (512,))
words = topic[:, None] * 10 + torch.randint(25, (512, 12))


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(80, 16)
        self.fc = nn.Linear(16, 6)
        self.act = nn.Softmax(dim=1)

    def forward(self, ids):
        return self.act(self.fc(self.embed(ids).mean(1)))


model = Bag()
criterion = nn.CrossEntropyLoss()
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(70):
    rows = torch.randint(512, (32,))
    out = model(words[rows])
    loss = criterion(out, topic[rows])
    opt.zero_grad()
    loss.backward()
    opt.step()
print("loss", loss.item())
