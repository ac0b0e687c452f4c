import itertools

import pytest
from harness import fork, run_preloaded, write_script


@pytest.fixture
def failed(tmp_path):
    """Records a program, and gives a function that retries it with some replacements made."""
    numbers = itertools.count()

    def record(source, *options, framework):
        run = run_preloaded(write_script(tmp_path, source), tmp_path / "rec", *options, framework=framework)
        assert run.status == 3, run.stderr

        def retry(*edits):
            edited = source
            for old, new in edits:
                assert old in edited
                edited = edited.replace(old, new)
            write_script(tmp_path, edited)
            status, _, stderr = fork(framework, ["opscope", "retry", "rec", "-o", f"retry{next(numbers)}"], tmp_path)
            return status, stderr

        retry.run = run
        return retry

    return record
