import torch
from torch import nn

torch.manual_seed(135)
field = nn.Sequential(nn.Linear(3, 16), nn.Softplus(), nn.Linear(16, 1))
opt = torch.optim.Adam(field.parameters(), lr=1e-2)

for step in range(5):
    origin = torch.rand(16, 3) - 0.5
    direction = nn.functional.normalize(torch.randn(16, 3))
    direction[:3] = torch.eye(3)
    inverse = direction.reciprocal()
    t0, t1 = (-1 - origin) * inverse, (1 - origin) * inverse
    near = torch.minimum(t0, t1).amax(1).clamp_min(0)
    far = torch.maximum(t0, t1).amin(1)
    points = origin + direction * torch.lerp(near, far, torch.rand(16))[:, None]
    loss = nn.functional.mse_loss(field(points).squeeze(1), points.norm(dim=1) - 0.5)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
