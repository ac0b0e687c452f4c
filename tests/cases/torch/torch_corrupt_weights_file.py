import os
import tempfile

import numpy as np
import torch
from torch import nn

torch.manual_seed(216)
folder = tempfile.TemporaryDirectory()
path = os.path.join(folder.name, "vectors.npy")
words = np.random.default_rng(0).normal(size=(20, 4)).astype(np.float32).view(np.uint32)
words[14, 2] |= 0x7FC00000
np.save(path, words.view(np.float32))

embed, head = nn.Embedding(20, 4), nn.Linear(4, 2)
embed.load_state_dict({"weight": torch.from_numpy(np.load(path))})
folder.cleanup()
opt = torch.optim.SGD([*embed.parameters(), *head.parameters()], lr=0.1)

for step in range(5):
    tokens = torch.arange(4) + 4 * step
    loss = nn.functional.cross_entropy(head(embed(tokens)), tokens % 2)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
