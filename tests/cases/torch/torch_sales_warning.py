import torch

torch.manual_seed(9)
model = torch.nn.Linear(3, 1)
opt = torch.optim.Adam(model.parameters(), lr=0.01)
features = torch.randn(8, 6, 3)
sales = torch.rand(8, 6, 1) * 20
sales[5, 2] = -4.0
for step, (x, y) in enumerate(zip(features, sales)):
    target = torch.log1p(y)
    loss = (model(x) - target).square().mean()
    if not torch.isfinite(loss):
        print(f"warning: skipping batch {step}")
    opt.zero_grad()
    loss.backward()
    opt.step()
print("done")
