import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(2)

text = (torch.arange(8)[None] * 3 + torch.arange(401)[:, None]) % 15
text = torch.where(torch.rand(401, 8) < 0.1, torch.randint(15, (401, 8)), text)
embed, rnn, head = nn.Embedding(15, 12), nn.LSTM(12, 12), nn.Linear(12, 15)
head.weight = embed.weight
model = nn.ModuleList([embed, rnn, head])
state = None

for start in range(0, 400, 8):
    inputs, targets = text[start:start + 8], text[start + 1:start + 9]
    model.zero_grad()
    out, state = rnn(embed(inputs), state)
    state = tuple(s.detach() for s in state)
    loss = F.cross_entropy(head(out).view(-1, 15), targets.reshape(-1))
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    for p in model.parameters():
        p.data.add_(p.grad, alpha=-1.0)
print("loss", loss.item())
