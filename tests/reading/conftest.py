import pytest
from harness import run_script, write_script

from reading.programs import DETECTOR, WATCHES, Recorded


@pytest.fixture(scope="session")
def detector(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    script = write_script(folder, DETECTOR)
    run = run_script(script, folder / "it's [a] run", "--keep-going", *WATCHES)
    assert run.status == 3, run.stderr
    script.write_text(script.read_text() + "# edited since\n")
    return Recorded(script, run.recording)


@pytest.fixture(autouse=True)
def own_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "settings"))
