import torch
from torch import nn

torch.manual_seed(2)

users, films = torch.randint(40, (800,)), torch.randint(30, (800,))
rating = (torch.randn(40, 3)[users] * torch.randn(30, 3)[films]).sum(1)


class Factors(nn.Module):
    def __init__(self):
        super().__init__()
        self.user, self.film = nn.Embedding(40, 5), nn.Embedding(30, 5)
        self.user_bias, self.film_bias = nn.Embedding(40, 1), nn.Embedding(30, 1)

    def forward(self, u, f):
        dot = (self.user(u) * self.film(f)).sum(1)
        return dot + self.user_bias(u) + self.film_bias(f)


model = Factors()
opt = torch.optim.Adam(model.parameters(), lr=3e-2)
for epoch in range(3):
    for rows in torch.randperm(800).split(50):
        loss = (model(users[rows], films[rows]) - rating[rows]).square().mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
print("loss", loss.item())
