import copy
import torch
from torch import nn

torch.manual_seed(0)
rule = torch.randn(10)
sites = [(x, (x @ rule > 0).long()) for x in torch.randn(4, 96, 10)]
held_x, held_y = sites.pop()
server = nn.Sequential(nn.Linear(10, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 2))

def local_fit(x, y):
    model = copy.deepcopy(server).train()
    opt = torch.optim.SGD(model.parameters(), 0.05)
    for xb, yb in zip(x.split(32), y.split(32)):
        opt.zero_grad()
        nn.functional.cross_entropy(model(xb), yb).backward()
        opt.step()
    return model.state_dict()

shared = [name for name, value in server.state_dict().items() if value.is_floating_point()]
velocity = {name: 0.0 for name in shared}
for rnd in range(8):
    replies = [local_fit(x, y) for x, y in sites]
    state = server.state_dict()
    for name in shared:
        delta = torch.stack([reply[name] for reply in replies]).mean(0) - state[name]
        velocity[name] = 0.9 * velocity[name] + delta
        state[name] = state[name] + velocity[name]
    server.load_state_dict(state)
    server.eval()
    with torch.no_grad():
        logits = server(held_x)
    print(rnd, nn.functional.cross_entropy(logits, held_y).item())
