"""Installed outside the checkout, opscope does its main job; installed alone, it reads."""

import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
from harness import CASES, execute

ROOT = Path(__file__).parents[1]
OLDEST_TENSORFLOW = "tensorflow-cpu==2.17.*"


def succeed(*command, **options):
    done = execute(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.network
@pytest.mark.torch
def test_an_installed_copy_finds_the_demo_bug(tmp_path):
    succeed(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)  # the wheel, from the sdist
    succeed(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python, opscope = tmp_path / "venv/bin/python", tmp_path / "venv/bin/opscope"
    (wheel,) = tmp_path.glob("*.whl")
    succeed(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile", wheel)
    # PyTorch is borrowed from this environment, after the new one's own packages, and only for the run.
    packages = Path(succeed(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    run = execute(opscope, "run", "-o", "recording", ROOT / "examples/detector.py", cwd=tmp_path)
    (packages / "borrowed.pth").unlink()
    why = execute(opscope, "why", "recording", cwd=tmp_path)
    succeed(opscope, "report", "recording", "-o", "report.html", cwd=tmp_path)

    assert execute(python, "-c", "import torch").returncode == 1
    assert (run.returncode, why.returncode) == (3, 3), run.stderr
    assert "size = torch.log(extent / ANCHOR)" in why.stdout
    assert why.stdout in run.stderr
    assert "native tap" not in run.stderr and "Python tap" not in run.stderr  # so it has the very same sources
    assert "<mark>torch.log(extent / ANCHOR)</mark>" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.network
@pytest.mark.no_framework
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="that release has no build for this Python")
@pytest.mark.parametrize(
    "installs",
    [[[OLDEST_TENSORFLOW], [ROOT]], [[ROOT], [OLDEST_TENSORFLOW]], [[ROOT, OLDEST_TENSORFLOW]]],
    ids=["after", "before", "together"],
)
def test_it_installs_beside_the_oldest_tensorflow(installs, tmp_path):
    """Which needs NumPy 1 and protobuf 4. pip heeds an installed package's needs only within one command."""
    succeed(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    pip, opscope = [sys.executable, "-m", "pip", "--python", tmp_path / "venv"], tmp_path / "venv/bin/opscope"
    for requirements in installs:
        succeed(*pip, "install", "--quiet", "--no-compile", *requirements)
    succeed(*pip, "check")

    run = execute(opscope, "run", "-o", "recording", CASES / "tensorflow/tf_eager_heading.py", cwd=tmp_path)
    succeed(opscope, "report", "recording", "-o", "report.html", cwd=tmp_path)
    assert run.returncode == 3, run.stderr
    assert "<mark>" in (tmp_path / "report.html").read_text("utf-8")
    shutil.rmtree(tmp_path / "venv")  # over a gigabyte, which pytest would keep


@pytest.mark.network
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
def test_it_installs_from_git(tmp_path):
    install = ["install", "--quiet", "--no-compile", "--no-deps", "--target", tmp_path, f"git+{ROOT.as_uri()}"]
    succeed(sys.executable, "-m", "pip", *install)

    committed = succeed("git", "ls-tree", "-r", "--name-only", "HEAD:src", cwd=ROOT).splitlines()
    assert [name for name in committed if not (tmp_path / name).exists()] == []
    assert succeed(tmp_path / "bin/opscope", "--version", env={"PYTHONPATH": str(tmp_path)}).startswith("opscope ")
