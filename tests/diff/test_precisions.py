"""Across precisions: rounding that passes, rounding that stays, and an overflow that later ops hide."""

import pytest
import torch
from harness import line_of


def line(marker):
    return line_of(__file__, f"  # {marker}")


@pytest.fixture
def diff(record):
    def compare(program, dtype, rtol, **both):
        a = record(lambda: program(torch.float32, **both), detail="stats")
        return a.diff(record(lambda: program(dtype, **both), detail="stats"), rtol=rtol)

    return compare


def test_rounding_counts_only_if_the_model_does_not_recover_from_it(diff):
    def program(dtype, share):
        x, weight, head = (torch.randn(size).to(dtype) for size in [(8, 32), (32, 32), (32, 16)])
        branch = x
        for _ in range(8):
            branch = (branch @ weight / 2).sin()  # each round about doubles the error
        print(((x + share * branch) @ head).tolist())

    answer = diff(program, torch.bfloat16, 5e-2, share=0.01)
    assert (answer.verdict, answer.counts.differing > 0) == ("same", True)
    assert diff(program, torch.bfloat16, 5e-2, share=10).first.cause == "drift"


@pytest.mark.parametrize("hidden_by", ["a rotation", "the residual"])
def test_the_first_overflow_is_named_though_something_after_it_agrees(diff, hidden_by):
    def program(dtype):
        x, weight = torch.randn(4, 16), torch.randn(16, 16) / 4
        x[0, 0] = 3000
        x, weight, sine = x.to(dtype), weight.to(dtype), torch.arange(4.0).sin()[:, None].to(dtype)
        squares = x.pow(2)  # first
        branch = (x * squares.mean(-1, keepdim=True).rsqrt()) @ weight
        x = x + (branch / 8 if hidden_by == "the residual" else (branch + branch * sine) @ weight * 100)
        print((x * x.pow(2).mean(-1, keepdim=True).rsqrt() @ weight).tolist())

    first = diff(program, torch.float16, 1e-2).first
    assert (first.cause, first.a.op, first.a.line) == ("dtype", "pow", line("first"))


def test_a_mask_that_overflows_hides_no_more_than_it_did(diff):
    def program(dtype):
        x = torch.randn(6, 8).to(dtype)
        mask = (torch.ones(6, 6).triu(1) * -1e9).to(dtype)
        print((torch.addmm(mask, x, x.T, alpha=0.1).softmax(-1) @ x).tolist())

    assert diff(program, torch.float16, 1e-2).verdict == "same"
