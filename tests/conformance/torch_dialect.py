"""The conformance programs' words, in PyTorch."""

import torch

FRAMEWORK = "torch"
array, where, log, sqrt, exp, isnan = torch.tensor, torch.where, torch.log, torch.sqrt, torch.exp, torch.isnan
mean, total, argmax = torch.mean, torch.sum, torch.argmax
softmax = torch.nn.Softmax(-1)
isfinite, every, argsort, take = torch.isfinite, torch.all, torch.argsort, torch.take
cast, half, single = torch.Tensor.to, torch.float16, torch.float32


def function(body, mode):
    return body


def with_gradient(loss, mode):
    def both(weights, batch):
        weights = weights.detach().requires_grad_()
        value = loss(weights, batch)
        return value.detach(), torch.autograd.grad(value, weights)[0]

    return both


class Trainer:
    """`change` gives what to take from the weights, for a gradient."""

    def __init__(self, loss, weights, mode, change=lambda gradient: 0.1 * gradient):
        self._loss, self._weights, self._change = loss, torch.nn.Parameter(torch.tensor(weights)), change

    def step(self, batch):
        loss = self._loss(self._weights, batch)
        loss.backward()
        with torch.no_grad():
            self._weights -= self._change(self._weights.grad)
        self._weights.grad = None
        return loss.detach()

    def weights(self):
        return self._weights.tolist()


class State(torch.nn.Module):
    def __init__(self, values, fold, mode):
        super().__init__()
        self.register_buffer("value", torch.as_tensor(values).clone())
        self._fold = fold

    def forward(self, x):
        self.value.copy_(self._fold(self.value, x))

    def fold(self, x):
        self(x)

    def assign(self, value):
        self.value.copy_(value)

    def save(self, path):
        torch.save(self.state_dict(), path)

    def values(self):
        return self.value.tolist()
