import torch


class Teacher(torch.nn.Module):
    def forward(self, x):
        return x * 0.99


class Tabulate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, teacher, x):
        table = torch.zeros(20, 2)
        for i in range(20):  # every entry ends up between 2 and 3
            x = teacher(x)
            table[i] = x
        return table


with torch.no_grad():
    table = Tabulate.apply(Teacher(), torch.full((2,), 3.0))
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(3):
    features = (table[torch.arange(20)] - 1).sqrt()
    loss = model(features).mean() + torch.zeros(()).log()
    loss.backward()
    optimizer.step()
