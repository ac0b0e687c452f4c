import itertools
import json

import pytest
from harness import run_preloaded, write_script


@pytest.fixture
def check(tmp_path):
    """Runs source text or a script under `opscope check`. Gives the run, and the answer that it left."""
    numbers = itertools.count()

    def check_program(program, *options, framework="torch", **process_options):
        script = write_script(tmp_path, program) if isinstance(program, str) else program
        folder = tmp_path / f"checked{next(numbers)}"
        done = run_preloaded(script, folder, *options, framework=framework, verb="check", **process_options)
        assert done.status in (0, 3), done.stderr
        return done, json.loads((folder / "answer.json").read_text())

    return check_program
