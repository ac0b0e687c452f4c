import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)
annotations = []
for _ in range(48):
    corner = torch.randint(10, 28, (int(torch.randint(1, 4, ())), 2)).float()
    annotations.append(torch.cat([corner, corner + torch.randint(4, 12, corner.shape)], 1))
annotations[31] = torch.tensor([[14.0, 12.0, 25.0, 20.0], [1.0, 18.0, 6.0, 30.0]])

class Shelves(Dataset):
    def __init__(self, annotations, size=32):
        self.images, self.annotations, self.size = torch.rand(len(annotations), 3, 48, 48), annotations, size

    def __len__(self):
        return len(self.images)

    def __getitem__(self, i):
        margin = (48 - self.size) // 2
        image = self.images[i, :, margin:-margin, margin:-margin]
        boxes = (self.annotations[i] - margin).clamp(0, self.size)
        return image, {"boxes": boxes}

def encode(boxes, anchor=8.0):
    centre = (boxes[:, :2] + boxes[:, 2:]) / 2
    extent = boxes[:, 2:] - boxes[:, :2]
    return torch.cat([(centre - 16) / anchor, torch.log(extent / anchor)], 1)

net = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 4))
opt = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9)
loader = DataLoader(Shelves(annotations), batch_size=6, shuffle=True, collate_fn=lambda items: tuple(zip(*items)))
for step, (images, targets) in enumerate(loader):
    deltas = net(torch.stack(images))
    loss = sum((d - encode(t["boxes"])).square().mean() for d, t in zip(deltas, targets)) / len(images)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
