import io

import torch

torch.manual_seed(13)
layer = torch.nn.Linear(4, 5)
opt = torch.optim.SGD(layer.parameters(), lr=0.1)
for _ in range(4):
    opt.zero_grad()
    (layer(torch.randn(8, 4)) - 1).abs().mean().backward()
    opt.step()

checkpoint = io.BytesIO()
with torch.no_grad():
    weakest = layer.weight.abs().sum(1).argmin()
    layer.weight[weakest] = 0
    peak = layer.weight.abs().amax(1, keepdim=True)
    layer.weight.div_(peak)
    torch.save(layer.state_dict(), checkpoint)
    layer.weight.nan_to_num_()
print("wrote", checkpoint.tell(), "bytes")
