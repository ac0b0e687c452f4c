import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(2)

labels = torch.randint(2, (80,))
bags = [torch.randn(int(n), 10) for n in torch.randint(6, 14, (80,))]
for bag, label in zip(bags, labels):
    bag[:2, :3] += 2.5 * label
features = nn.Sequential(nn.Linear(10, 16), nn.ReLU())
attend = nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 1, bias=False))
classify = nn.Linear(16, 2)
opt = torch.optim.Adam(nn.ModuleList([features, attend, classify]).parameters(), lr=3e-3)

running = 0.0
for bag, label in zip(bags, labels):
    h = features(bag)
    weights = torch.softmax(attend(h), dim=0)
    loss = F.cross_entropy(classify((weights * h).sum(0, keepdim=True)), label[None])
    opt.zero_grad()
    loss.backward()
    opt.step()
    running += loss.item()
print("loss", running / 80)
