"""A recording, and what is made from it, is no more readable than the source that it copies."""

import os

import pytest
from harness import cli, execute, fork, write_script

import opscope
from opscope.recording.access import mode_for

OPEN, GROUP, PRIVATE = {0o755, 0o644}, {0o750, 0o640}, {0o700, 0o600}
MODEL = "import torch\ndef loss(): return torch.ones(2).sum()\n"


def modes(*roots):
    return {path.stat().st_mode & 0o777 for root in roots for path in (root, *root.rglob("*"))}


def put(folder, name, source, mode=0o644):
    folder.mkdir(exist_ok=True)
    path = write_script(folder, source, name)
    path.chmod(mode)
    return path


@pytest.fixture
def record_in(tmp_path):
    """Runs opscope in `tmp_path` under a umask, and returns what the program printed."""

    def record(*arguments, umask=0o022):
        starter = f"import os, sys\nfrom opscope.cli import main\nos.umask({umask})\nsys.exit(main())"
        status, stdout, stderr = fork("torch", [put(tmp_path, "starter.py", starter), "run", *arguments], tmp_path)
        assert status == 0, stderr
        return stdout

    return record


@pytest.mark.parametrize(
    ("script", "umask", "expected"),
    [(0o644, 0o022, OPEN), (0o640, 0o022, GROUP), (0o600, 0o022, PRIVATE), (0o644, 0o077, PRIVATE)],
)
def test_a_recording_follows_its_script_and_the_umask(tmp_path, record_in, script, umask, expected):
    record_in("-o", "rec", put(tmp_path, "train.py", MODEL + "loss()", script), umask=umask)
    assert modes(tmp_path / "rec") == expected


def test_it_is_private_before_the_program_begins(tmp_path, record_in):
    source = "import pathlib\nprint({oct(path.stat().st_mode)[-2:] for path in pathlib.Path().glob('rec/**/*')})"
    assert record_in("-o", "rec", put(tmp_path, "train.py", source, 0o600)) == "{'00'}\n"


def test_a_private_module_shuts_the_recording_before_it_is_copied(tmp_path, record_in):
    put(tmp_path, "model.py", MODEL, 0o600)
    source = """
        import os, torch, model
        from opscope.capture.session import Session
        torch.ones(1)
        Session.active.writer.flush()
        print(oct(os.stat("rec/attempt-0.rank-0/files").st_mode)[-3:])
        model.loss()
        print(oct(os.stat("rec/attempt-0.rank-0/files").st_mode)[-3:])
    """
    assert record_in("-o", "rec", put(tmp_path, "train.py", source)).split() == ["755", "700"]
    assert modes(tmp_path / "rec") == PRIVATE


def test_a_private_folder_counts_even_behind_a_link(tmp_path, record_in):
    (tmp_path / "train.py").symlink_to(put(tmp_path / "mine", "train.py", MODEL + "loss()"))
    (tmp_path / "mine").chmod(0o700)
    record_in("-o", "rec", "train.py")
    assert modes(tmp_path / "rec") == PRIVATE


def test_another_groups_source_is_not_given_to_ours(tmp_path):
    others = [group for group in ([1] if os.geteuid() == 0 else os.getgroups()) if group != os.getegid()]
    if not others:
        pytest.skip("this user has only one group")
    script = put(tmp_path, "train.py", "", 0o640)
    os.chown(script, -1, others[0])
    (tmp_path / "team").mkdir()
    os.chown(tmp_path / "team", -1, others[0])
    (tmp_path / "team").chmod(0o2775)

    assert (mode_for(tmp_path / "rec", [script]), mode_for(tmp_path / "team/rec", [script])) == (0o700, 0o770)


def test_source_that_is_not_a_file_of_its_own(tmp_path):
    archive = put(tmp_path, "code.zip", "", 0o640)
    assert mode_for(tmp_path / "rec", [archive / "package/model.py"]) == 0o770
    assert mode_for(tmp_path / "rec", ["<ipython-input-1>"]) == 0o700


def test_a_folder_that_the_user_had_keeps_its_mode(tmp_path, record_in):
    (folder := tmp_path / "rec").mkdir()
    folder.chmod(0o775)
    put(tmp_path, "model.py", MODEL, 0o600)
    record_in("-o", "rec", put(tmp_path, "train.py", "import model; model.loss()"))

    assert folder.stat().st_mode & 0o777 == 0o775
    assert modes(*folder.iterdir()) == PRIVATE


def test_the_ranks_of_a_private_script_and_their_marks_are_private(tmp_path, record_in):
    source = (
        "import torch\ntorch.multiprocessing.start_processes(lambda _: torch.ones(1), nprocs=2, start_method='fork')"
    )
    record_in("-o", "rec", put(tmp_path, "train.py", source, 0o600))

    assert any((tmp_path / "rec").glob(".attempt-*"))
    assert modes(tmp_path / "rec") == PRIVATE


@pytest.mark.parametrize(("script", "expected"), [(0o644, 0o644), (0o600, 0o600)])
def test_a_report_follows_its_recording_even_over_an_old_file(tmp_path, record_in, script, expected):
    record_in("-o", "rec", put(tmp_path, "train.py", MODEL + "loss()", script))
    page = put(tmp_path, "r.html", "old")

    opscope.open(tmp_path / "rec").report(page)

    assert (page.stat().st_mode & 0o777, "train.py" in page.read_text()) == (expected, True)


def test_git_ignores_the_default_folder(tmp_path):
    execute("git", "init", cwd=tmp_path)
    cli("run", put(tmp_path, "train.py", "pass", 0o600), cwd=tmp_path)

    assert execute("git", "status", "--porcelain", "-uall", cwd=tmp_path).stdout == "?? train.py\n"
    assert modes(*(tmp_path / "opscope-runs").glob("*-train")) == PRIVATE
    assert "train.py" in cli("ri", "opscope-runs", cwd=tmp_path).stdout


def test_the_users_own_gitignore_stays(tmp_path):
    own = put(tmp_path / "opscope-runs", ".gitignore", "*.parquet\n")
    assert cli("run", put(tmp_path, "train.py", "pass"), cwd=tmp_path).returncode == 0
    assert own.read_text() == "*.parquet\n"
