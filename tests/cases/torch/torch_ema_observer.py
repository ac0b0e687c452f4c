import torch
from torch import nn

torch.manual_seed(203)


class FakeQuant(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("bounds", torch.tensor([float("inf"), float("-inf")]))
        self.enabled = False

    def forward(self, x):
        seen = torch.stack(x.detach().aminmax())
        self.bounds.lerp_(seen, 0.1)
        if not self.enabled:
            return x
        scale = (self.bounds[1] - self.bounds[0]) / 255
        return x + ((x / scale).round() * scale - x).detach()


model = nn.Sequential(nn.Linear(4, 8), FakeQuant(), nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(6):
    model[1].enabled = step >= 3
    x = torch.randn(16, 4)
    loss = nn.functional.mse_loss(model(x), x[:, :1])
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
