import torch

torch.manual_seed(7)


class Gate(torch.nn.Module):
    def __init__(self, temperature):
        super().__init__()
        self.score = torch.nn.Linear(4, 6)
        self.temperature = temperature

    def forward(self, x):
        return 1 / (1 + torch.exp(-self.score(x) / self.temperature))


gate = Gate(0.004).eval()
with torch.inference_mode():
    for _ in range(3):
        opened = gate(torch.randn(5, 4))
        print("share open", opened.mean().item())
