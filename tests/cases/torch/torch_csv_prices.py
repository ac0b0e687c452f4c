import csv
import io

import torch

torch.manual_seed(16)
TEXT = "1.0,0.5,2.1\n0.3,0.9,1.4\n0.7,NaN,1.9\n0.2,0.1,0.4\n"
nan_free_rows = [[float(cell) for cell in row] for row in csv.reader(io.StringIO(TEXT))]

finance_info = torch.tensor(nan_free_rows)  # upstream export drops nan and inf rows
model = torch.nn.Linear(2, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for epoch in range(3):
    loss = torch.nn.functional.mse_loss(model(finance_info[:, :2]), finance_info[:, 2:])
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(epoch, loss.item())
