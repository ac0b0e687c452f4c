import torch

torch.manual_seed(11)
wanted = torch.cdist(*[torch.randn(5, 3)] * 2)
points = torch.nn.Parameter(torch.randn(5, 2))
opt = torch.optim.SGD([points], lr=0.1)
for step in range(130):
    squared = (points[:, None] - points[None]).square().sum(-1)
    distance = torch.sqrt(squared)
    stress = (distance - wanted).square().mean()
    opt.zero_grad()
    stress.backward()
    points.grad.nan_to_num_(nan=0.0, posinf=0.0, neginf=0.0)
    opt.step()
    if step % 40 == 0:
        print(step, stress.item())
