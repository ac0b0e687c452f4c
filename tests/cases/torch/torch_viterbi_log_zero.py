import torch
from torch import nn

torch.manual_seed(127)
transition = torch.tensor([[0.6, 0.4, 0.0], [0.0, 0.7, 0.3], [0.0, 0.0, 1.0]]).log()
initial = torch.tensor([1.0, 0.0, 0.0]).log()
acoustic = nn.Linear(4, 3).eval()

with torch.no_grad():
    for utterance in torch.randn(3, 8, 4):
        emissions = acoustic(utterance).log_softmax(-1)
        delta, pointers = initial + emissions[0], []
        for frame in emissions[1:]:
            delta, previous = (delta[:, None] + transition).max(0)
            delta = delta + frame
            pointers.append(previous)
        path = [delta.argmax().item()]
        for previous in reversed(pointers):
            path.append(previous[path[-1]].item())
        print(path[::-1], f"score {delta.max().item():.3f}")
