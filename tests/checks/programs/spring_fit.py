import torch

torch.manual_seed(1)

x = torch.randn(200, 3)
y = x @ torch.tensor([1.5, -2.0, 0.7]) + 0.4 + 0.3 * torch.randn(200)
w = torch.randn(3, requires_grad=True)
b = torch.zeros(1, requires_grad=True)
rate = 0.01


def predict(inputs):
    return inputs @ w + b


for step in range(80):
    loss = ((predict(x) - y) ** 2).mean()
    loss.backward()
    with torch.no_grad():
        w -= rate * w.grad
        b -= rate * b.grad
    if step % 20 == 0:
        print(step, loss.item())
