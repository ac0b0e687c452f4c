import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(1)

z = torch.randn(512, 6)
images, texts = z @ torch.randn(6, 20), z @ torch.randn(6, 14)
image_tower, text_tower = nn.Linear(20, 12), nn.Linear(14, 12)
log_scale = nn.Parameter(torch.tensor(2.0))
opt = torch.optim.Adam([*image_tower.parameters(), *text_tower.parameters(), log_scale], lr=5e-3)

for step in range(60):
    rows = torch.randperm(512)[:32]
    a = F.normalize(image_tower(images[rows]), dim=-1)
    b = F.normalize(text_tower(texts[rows]), dim=-1)
    logits = log_scale.exp().clamp(max=100) * a @ b.T
    by_image = -logits.log_softmax(dim=1).diagonal().mean()
    by_text = -logits.log_softmax(dim=0).diagonal().mean()
    loss = (by_image + by_text) / 2
    opt.zero_grad()
    loss.backward()
    opt.step()
print("loss", loss.item())
