import torch
from torch import nn

torch.manual_seed(5)


class Quantizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.tensor([[0.0, 0.0], [0.5, 0.5], [40.0, 40.0]]))

    def forward(self, z):
        index = torch.cdist(z.detach(), self.codes).argmin(1)
        chosen = self.codes[index]
        with torch.no_grad():
            members = nn.functional.one_hot(index, 3).float()
            self.codes.copy_(members.T @ z)
            self.codes.div_(members.sum(0)[:, None])
            dead = self.codes.isnan().any(1)
            self.codes[dead] = z[: int(dead.sum())]
        return chosen, int(dead.sum())


encoder, quantizer = nn.Linear(4, 2), Quantizer()
opt = torch.optim.SGD(encoder.parameters(), lr=0.05)
for step in range(6):
    z = encoder(torch.randn(16, 4))
    chosen, restarted = quantizer(z)
    loss = (z - chosen).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, restarted, loss.item())
