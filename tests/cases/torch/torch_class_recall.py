import numpy as np
import torch
import torch.nn.functional as F

torch.manual_seed(4)
x = torch.randn(48, 5)
y = x[:, :3].argmax(1)
model = torch.nn.Linear(5, 4)
opt = torch.optim.SGD(model.parameters(), lr=0.5)
for epoch in range(6):
    opt.zero_grad()
    F.cross_entropy(model(x[:32]), y[:32]).backward()
    opt.step()
    with torch.no_grad():
        truth = F.one_hot(y[32:], 4)
        guess = F.one_hot(model(x[32:]).argmax(1), 4)
        recall = ((truth * guess).sum(0) / truth.sum(0)).numpy()
    present = recall[~np.isnan(recall)]
    print(epoch, "macro recall", present.mean(), "over", len(present), "classes")
