import copy

import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(2)

y = torch.randint(3, (512,))
x = torch.randn(3, 12)[y] + torch.randn(512, 12)
student = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 3))
teacher = copy.deepcopy(student)
opt = torch.optim.Adam(student.parameters(), lr=5e-3)

for step in range(60):
    known, unknown = torch.randint(64, (16,)), torch.randint(64, 448, (32,))
    with torch.no_grad():
        soft = teacher(x[unknown]).softmax(1)
    loss = F.cross_entropy(student(x[known]), y[known]) + 0.3 * F.cross_entropy(student(x[unknown]), soft)
    opt.zero_grad()
    loss.backward()
    opt.step()
    for t, s in zip(teacher.parameters(), student.parameters()):
        t.data.mul_(0.95).add_(s.data, alpha=0.05)

teacher.eval()
with torch.no_grad():
    print("accuracy", (teacher(x[448:]).argmax(1) == y[448:]).float().mean().item())
