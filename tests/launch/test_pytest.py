"""`pytest --opscope`."""

import re
import sys

import pytest
from harness import cli, execute, fork, write_script
from launched import FAULTY_LINE, PROGRAMS, born

TESTS = f"""
    import sys, unittest, opscope, pytest, torch
    sys.path.insert(0, {str(PROGRAMS)!r})
    from train import train

    @pytest.fixture
    def logs():
        return torch.zeros(2).log()

    def test_before(): train(2.0)
    def test_negative(): train(0.5)
    def test_between(): train(2.0)
    def test_zero(): train(1.0)
    def test_without_a_model(): pass
    def test_fixture(logs): torch.nn.Linear(2, 1)(logs).sum().backward()
    def test_allowed():
        with opscope.allow():
            assert torch.zeros(1).log().item() < 0
    def test_own_failure(): assert train(2.0) == 3.0
    def test_both(): assert (torch.zeros(()) / 0).item() == 0, "not zero"
    @pytest.mark.xfail(strict=True)
    def test_expected(): train(0.5)
    class Case(unittest.TestCase):
        def test_unittest(self): train(0.5)
    @pytest.fixture(scope="module")
    def trained(): train(1.0)
    def test_sets_up(trained): pass
    def test_shares(trained): pass
    def test_after(): train(2.0)
"""


@pytest.mark.torch
@pytest.mark.parametrize("flag", ["--opscope", "--opscope=guard"])
def test_only_the_tests_that_made_a_fault_fail_each_with_its_answer(tmp_path, flag):
    write_script(tmp_path, TESTS, "test_model.py")
    runner = write_script(tmp_path, "import sys, pytest; sys.exit(int(pytest.main()))", "run_tests.py")
    status, stdout, _ = fork("torch", [str(runner), flag, "test_model.py", "-p", "no:cacheprovider"], tmp_path)
    _, *pieces = re.split(
        r"^_+ (?:ERROR at setup of )?(\S+) _+$", stdout.partition("short test summary")[0], flags=re.MULTILINE
    )
    failures = dict(zip(pieces[::2], pieces[1::2], strict=True))
    expected = {
        "test_negative": "log of a negative number",
        "test_zero": "log of zero",
        "test_sets_up": "log of zero",
        "test_shares": "log of zero",
        "test_fixture": "in logs",
        "test_own_failure": "assert 2.0 == 3.0",
        "test_both": "division by zero",
        "Case.test_unittest": "log of a negative number",
    }

    assert (status, "6 failed, 5 passed, 1 xfailed, 2 errors" in stdout, set(failures)) == (1, True, set(expected)), (
        stdout
    )
    assert [name for name, text in expected.items() if text not in failures[name]] == []
    assert [name for name, text in failures.items() if "failed by itself" in text] == ["test_both"]
    assert born(next(tmp_path.glob("opscope-runs/*-test_zero"))) == ("train.py", FAULTY_LINE, 2)
    assert len(list(tmp_path.glob("opscope-runs/*/"))) == 7


@pytest.mark.parametrize("flags", [[], ["--opscope"]])
def test_it_does_nothing_unless_asked_and_leaves_nothing_if_all_is_well(tmp_path, flags):
    source = f"import sys\ndef test_it(): assert ('opscope.capture' in sys.modules) == {bool(flags)}"
    write_script(tmp_path, source, "test_it.py")
    done = execute(sys.executable, "-B", "-m", "pytest", "-p", "no:cacheprovider", *flags, cwd=tmp_path)

    assert (done.returncode, [path.name for path in tmp_path.iterdir()]) == (0, ["test_it.py"]), done.stdout


def test_pytest_does_not_warn_that_opscope_came_first(tmp_path):
    write_script(tmp_path, "def test_it(): pass", "test_it.py")

    assert cli("run", "--", sys.executable, "-m", "pytest", "-W", "error", cwd=tmp_path).returncode == 0
