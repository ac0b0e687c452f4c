"""For `opscope doctor`: a finite loss whose gradient is not, at step 2, on the device that the argument names."""

import sys

import torch

accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
print("trial:", torch.__version__, accelerator.type if accelerator else "", flush=True)

model = torch.nn.Linear(2, 2, bias=False, device=sys.argv[1])
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for scale in (1.0, 2.0, 0.0, 3.0):
    squares = model(torch.full((4, 2), scale, device=sys.argv[1])).square().sum()
    loss = squares.sqrt()  # the fault
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
