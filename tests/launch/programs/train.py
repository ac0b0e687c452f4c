"""Three steps for each offset among the arguments. The features of one below 1 are not finite at step 2."""

import sys

import torch


def train(offset):
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(3):
        features = torch.log(torch.full((4, 3), offset + 1 - step))  # the fault
        loss = model(features).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return offset


if __name__ == "__main__":
    for word in sys.argv[1:]:
        print("trained", train(float(word)))
