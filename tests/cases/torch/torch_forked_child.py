# A forked child runs the model.
import os
import torch

m = torch.nn.Linear(4, 1)
m(torch.ones(4)).backward()
if not (pid := os.fork()):
    loss = m(torch.zeros(4).log()) * 0
    loss.backward()
    print("child's loss", loss.item(), flush=True)
    os._exit(0)
os.waitpid(pid, 0)
