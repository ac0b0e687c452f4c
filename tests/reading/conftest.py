import pytest
from harness import run_preloaded, write_script

import opscope
from reading.programs import DETECTOR, WATCHES, Recorded


@pytest.fixture(scope="session")
def detector(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    script = write_script(folder, DETECTOR)
    run = run_preloaded(script, folder / "it's [a] run", "--keep-going", *WATCHES)
    assert run.status == 3, run.stderr
    script.write_text(script.read_text() + "# edited since\n")
    return Recorded(script, run.recording, opscope.open(run.recording))


@pytest.fixture(autouse=True)
def own_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "settings"))
