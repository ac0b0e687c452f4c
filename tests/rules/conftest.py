import contextlib
import itertools

import pytest

import opscope
from opscope.capture.session import Session
from rules import numpy_adapter


@pytest.fixture
def built(tmp_path, answer_unasked):
    """Runs `program(adapter)` on the rules alone, and returns the answer."""
    numbers = itertools.count()

    def build(program):
        folder = tmp_path / f"built{next(numbers)}"
        with contextlib.suppress(opscope.Fault), opscope.record(folder):
            Session.active.sources.framework_folders.append(numpy_adapter.__file__)
            Session.active.attach("numpy", numpy_adapter.NumpyAdapter)
            program(Session.active.adapters[-1])
        return opscope.open(folder).why()

    return build
