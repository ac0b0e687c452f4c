import torch

torch.manual_seed(133)
distance = torch.full((8, 8), float("inf"), dtype=torch.float64).fill_diagonal_(0)
for a, b in [(0, 1), (1, 2), (2, 3), (3, 4), (5, 6), (6, 7)]:
    distance[a, b] = distance[b, a] = 1.0
for k in range(8):
    torch.minimum(distance, distance[:, k, None] + distance[k], out=distance)
i, j = (distance.isfinite() & (distance > 0)).nonzero(as_tuple=True)
points = torch.randn(8, 2, dtype=torch.float64, requires_grad=True)
opt = torch.optim.LBFGS([points], max_iter=4, line_search_fn="strong_wolfe")


def closure():
    opt.zero_grad()
    stress = ((points[i] - points[j]).norm(dim=1) - distance[i, j]).square().mean()
    stress.backward()
    return stress


for step in range(3):
    print(f"step {step} stress {opt.step(closure).item():.5f}")
