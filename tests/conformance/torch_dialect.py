"""The conformance programs' words, in PyTorch."""

import torch

FRAMEWORK = "torch"
array, where, log, sqrt, exp, isnan = torch.tensor, torch.where, torch.log, torch.sqrt, torch.exp, torch.isnan
mean, total, argmax = torch.mean, torch.sum, torch.argmax
softmax = torch.nn.Softmax(-1)


def function(body, mode):
    return body


class Trainer:
    def __init__(self, loss, weights, mode):
        self._loss, self._weights = loss, torch.nn.Parameter(torch.tensor(weights))

    def step(self, batch):
        loss = self._loss(self._weights, batch)
        loss.backward()
        with torch.no_grad():
            self._weights -= 0.1 * self._weights.grad
        self._weights.grad = None
        return loss.detach()

    def weights(self):
        return self._weights.tolist()
