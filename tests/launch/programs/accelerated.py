"""For `accelerate launch`. The last process meets a batch of zeros at step 2."""

import torch
from accelerate import Accelerator

accelerator = Accelerator()
model = torch.nn.Linear(3, 1)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.05))
for step in range(4):
    batch = torch.ones(4, 3) * (step != 2 or not accelerator.is_last_process)
    loss = model(batch / batch.sum()).square().mean()  # the fault
    optimizer.zero_grad()
    accelerator.backward(loss)
    optimizer.step()
