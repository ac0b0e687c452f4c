import torch
from torch import nn
torch.manual_seed(0)
class Blk(nn.Module):
    def __init__(s, grow=False):
        super().__init__(); s.lin = nn.Linear(8, 8); s.norm = nn.LayerNorm(8); s.grow = grow; s.register_buffer("gain", torch.ones(8))
    def forward(s, x):
        h = s.lin(s.norm(x))
        if s.grow and STEP >= 60:
            s.gain.mul_(4.0)
        return x + h * s.gain
class Net(nn.Module):
    def __init__(s):
        super().__init__(); s.encoder_layers_with_a_long_name = nn.ModuleList([Blk(i == 3) for i in range(6)]); s.head = nn.Linear(8, 1)
    def forward(s, x):
        for b in s.encoder_layers_with_a_long_name: x = b(x)
        return s.head(x)
m = Net(); opt = torch.optim.Adam(m.parameters(), 1e-3)
for STEP in range(200):
    loss = m(torch.randn(16, 8)).pow(2).mean()
    opt.zero_grad(); loss.backward(); opt.step()
