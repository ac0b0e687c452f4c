"""No value reaches a page without values, whichever sentence tells the fault or the difference."""

import random
import re

import pytest
import torch

from opscope.views.report.pages import diff_page, report_page

pytestmark = pytest.mark.filterwarnings("ignore")


def tensor(*numbers, dtype=torch.float32):
    return torch.tensor(numbers, dtype=dtype)


def grow(x):
    weight = tensor(x).requires_grad_()
    for _ in range(9):
        (weight * 1e8).sum().backward()
        weight = (weight * 1e7).detach().requires_grad_()


def root_of_zero(x):
    weight = tensor(0, x).requires_grad_()
    (weight.sqrt() * x).sum().backward()
    torch.optim.SGD([weight], lr=0.1).step()


FAULTS = {
    "domain": lambda x: tensor(x, -x).log().sum().item(),
    "overflow": lambda x: torch.full((9,), x * 1e34).sum().item(),
    "epsilon_underflow": lambda x: (tensor(1).half() / (tensor(0).half() + x * 1e-13)).sum().item(),
    "scalar": lambda x: (tensor(x) * torch.nan).sum().item(),
    "growth": grow,
    "singular_gradient": root_of_zero,
}
DIFFERENCES = {
    "float": lambda x: tensor(1, 2) * x,
    "int": lambda x: tensor(1, 2) + int(x),
    "list": lambda x: torch.arange(7.0).roll([int(x)], [0]),
    "input": lambda x: tensor(x, 2).sqrt(),
}


def secret_for(name):
    """Five digits, none of which rounds up those before it."""
    return float("".join(random.Random(name).choices("1234", k=5)))


def shows(page, secret):
    """Whether it is there, whole or rounded at any scale. Markup holds any digits."""
    noise = r"<(style|script)>.*?</\1>|<style .*?</style>|<div><dt>(Started|Command|Settings|Options).*?</div>|<[^>]*>"
    text = re.sub(noise, " ", page, flags=re.S)
    first, second, third, fourth = str(secret)[:4]
    return bool(re.search(rf"(?<![\w.-])-?({first}\.{second}{third}|{first}{second},?{third}{fourth}\d)", text))


@pytest.mark.parametrize("name", FAULTS)
def test_the_page_of_a_fault(name, record):
    secret = secret_for(name)
    recording = record(lambda: FAULTS[name](secret), detail="stats", watch=[".*"])
    assert not shows(report_page(recording, values=False).text, secret)
    assert recording.why().mechanism_id == name and shows(report_page(recording).text, secret)


@pytest.mark.parametrize("name", DIFFERENCES)
def test_the_page_of_a_difference(name, record):
    secret = secret_for(name)
    a, b = (record(lambda x=x: DIFFERENCES[name](x), detail="stats") for x in (secret, secret + 1))
    known = a.diff(b)
    assert known.verdict == "diverged" and shows(diff_page(a, b, known=known).text, secret)
    assert not shows(diff_page(a, b, known=known, values=False).text, secret)
