import torch
from torch import nn

torch.manual_seed(124)


class Observer(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.register_buffer("low", torch.full((channels,), float("inf")))
        self.register_buffer("high", torch.full((channels,), float("-inf")))

    def forward(self, x):
        torch.minimum(self.low, x.detach().amin(0), out=self.low)
        self.high.copy_(torch.maximum(self.high, x.detach().amax(0)))
        scale = (self.high - self.low).clamp_min(1e-6) / 255
        return x + ((x / scale).round() * scale - x).detach()


model = nn.Sequential(Observer(4), nn.Linear(4, 8), nn.ReLU(), Observer(8), nn.Linear(8, 1))
model.load_state_dict({k: v.clone() for k, v in model.state_dict().items()})
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(5):
    x = torch.randn(16, 4)
    loss = nn.functional.mse_loss(model(x), x[:, :1])
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
