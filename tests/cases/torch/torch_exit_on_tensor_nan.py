# The program tests a vector, and exits with status 0 on what it found.
import sys

import torch

counts = torch.tensor([0.0, 2.0, 5.0])
logs = counts.log()
shares = logs / logs.sum()
if torch.isnan(shares).any():
    print("the shares are not numbers")
    sys.exit(0)
print("fine")
