import torch

torch.manual_seed(19)
x = torch.randn(10, 3)
y = torch.randn(10)
x[4], y[4] = 0.0, 0.0
w = torch.randn(3, requires_grad=True)
for step in range(5):
    squared = (x @ w - y) ** 2
    errors = squared.sqrt()
    loss = errors.mean()
    if loss.isnan():
        continue
    (grad,) = torch.autograd.grad(loss, w)
    with torch.no_grad():
        w -= 0.1 * grad
print("finished")
