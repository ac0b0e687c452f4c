import torch
from torch import nn

torch.manual_seed(236)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 16), nn.Linear(8, 4)

    def forward(self, x):
        value, gate = self.up(x).chunk(2, dim=-1)
        opening = gate.neg().exp_().add_(1).reciprocal_()
        return self.down(value * opening)


model = Gated().half().eval()
with torch.no_grad():
    for step in range(5):
        logits = model((torch.randn(6, 6) * 30).half())
        confidence, label = logits.float().softmax(-1).max(-1)
        print(f"step {step} labels {label.tolist()} confidence {confidence.mean().item():.3f}")
