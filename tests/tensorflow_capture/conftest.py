import contextlib
import itertools
from collections import defaultdict

import pytest

import opscope


@pytest.fixture
def record(tmp_path, answer_unasked):
    """Records a function in this process, and opens the recording. `seen` has what `on_value` got, by name."""
    numbers = itertools.count()

    def record_function(program, **options):
        seen, result = defaultdict(list), None

        def on_value(info, array):
            seen[info.name].append("uninitialised" if info.uninitialised else info if array is None else array.tolist())

        recorder = opscope.record(
            tmp_path / f"recorded{next(numbers)}", on_value=on_value if "watch" in options else None, **options
        )
        with contextlib.suppress(opscope.Fault), recorder:
            result = program()
        recording = opscope.open(recorder.path)
        assert not [gap for gap in recording.run_info().gaps if "could not record" in gap]
        recording.seen, recording.result, recording.rewritten = dict(seen), result, recorder.rewritten_graphs
        return recording

    return record_function
