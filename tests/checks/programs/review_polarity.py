import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(16, 16)
        self.rnn = nn.LSTM(16, 16, batch_first=True, bidirectional=True)
        self.drop = nn.Dropout(0.1)
        self.out = nn.Linear(32, 2)

    def forward(self, ids):
        states, (h, c) = self.rnn(self.embed(ids))
        query = h.contiguous().view(ids.size(0), -1)
        att = torch.bmm(states, query.unsqueeze(2)).softmax(1)
        return self.out(self.drop((att * states).sum(1) + query))


model = Classifier()
opt = torch.optim.Adam(model.parameters(), 1e-2)
for step in range(50):
    ids = torch.randint(16, (16, 16))
    loss = F.cross_entropy(model(ids), ids[:, -1] % 2)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
