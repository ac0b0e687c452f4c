import torch

torch.manual_seed(206)
data = torch.randn(64, dtype=torch.float64) * 0.1
mean = torch.zeros((), dtype=torch.float64, requires_grad=True)
variance = torch.tensor(0.4, dtype=torch.float64, requires_grad=True)
opt = torch.optim.LBFGS([mean, variance], lr=1.0, max_iter=2)


def closure():
    opt.zero_grad()
    fit = (data - mean).square().mean() / variance
    spread = variance.log()
    loss = 0.5 * (fit + spread)
    loss.backward()
    return loss


for step in range(3):
    print(f"step {step} loss {opt.step(closure).item():.4f}")
