import torch
from torch import nn

torch.manual_seed(126)
model = nn.Linear(6, 5)
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
ctc = nn.CTCLoss(zero_infinity=True)
frames = torch.tensor([10, 3, 8])
lengths = torch.tensor([4, 5, 3])

for step in range(4):
    log_probs = model(torch.randn(10, 3, 6)).log_softmax(-1)
    loss = ctc(log_probs, torch.randint(1, 5, (3, 5)), frames, lengths)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss {loss.item():.4f}")
