import torch
import torch.nn.functional as F

torch.manual_seed(12)
encoder = torch.nn.Linear(4, 3)
encoder.register_buffer("prototypes", torch.zeros(3, 3))
opt = torch.optim.SGD(encoder.parameters(), lr=0.1)
for episode in range(6):
    labels = torch.arange(12) % (2 if episode == 3 else 3)
    z = encoder(torch.randn(12, 4) + labels[:, None])
    with torch.no_grad():
        members = F.one_hot(labels, 3).float()
        encoder.prototypes.copy_(members.T @ z)
        encoder.prototypes /= members.sum(0).unsqueeze(1)
    loss = F.cross_entropy(z @ encoder.prototypes.T, labels)
    opt.zero_grad()
    loss.backward()
    opt.step()
    encoder.prototypes.nan_to_num_()
    print(episode, loss.item())
