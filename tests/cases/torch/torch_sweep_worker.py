import multiprocessing

import torch


def trial(model, offset):
    opt = torch.optim.SGD(model.parameters(), lr=0.05)
    x = torch.linspace(-1, 1, 12).reshape(4, 3)
    for _ in range(3):
        features = torch.log(x + offset)
        loss = model(features).square().mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
    print("offset", offset, "loss", loss.item(), flush=True)


if __name__ == "__main__":
    torch.manual_seed(18)
    model = torch.nn.Linear(3, 1)
    trial(model, 2.0)
    worker = multiprocessing.get_context("fork").Process(target=trial, args=(model, 0.5))
    worker.start()
    worker.join()
