import pytest
from harness import write_script
from stored import restore

import opscope
from reading.programs import AWKWARD_NAME, DETECTOR, Recorded, record_detector


def edited_since(script, recording):
    script.write_text(script.read_text() + "# edited since\n")
    return Recorded(script, recording, opscope.open(recording))


@pytest.fixture(scope="session")
def detector(tmp_path_factory):
    script = write_script(tmp_path_factory.mktemp("detector"), DETECTOR)
    return edited_since(script, restore("detector", script, script.with_name(AWKWARD_NAME)))


@pytest.fixture(scope="session")
def fresh_detector(tmp_path_factory):
    """For a test that reads PyTorch's own source, which the stored recording does not hold."""
    recorded = record_detector(tmp_path_factory.mktemp("detector"))
    return edited_since(recorded.script, recorded.path)


@pytest.fixture(autouse=True)
def own_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "settings"))
