"""Installed outside the checkout, opscope does its main job; installed alone, it reads."""

import sys
import sysconfig
from pathlib import Path

import pytest
from harness import execute

ROOT = Path(__file__).parents[1]


def succeed(*command, **options):
    done = execute(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.network
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_finds_the_demo_bug(source, tmp_path):
    if source == "wheel":
        succeed(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    succeed(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python, opscope = tmp_path / "venv/bin/python", tmp_path / "venv/bin/opscope"
    succeed(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile", requirement)
    # PyTorch is borrowed from this environment, after the new one's own packages, and only for the run.
    packages = Path(succeed(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    run = execute(opscope, "run", "-o", "recording", ROOT / "examples/detector.py", cwd=tmp_path)
    (packages / "borrowed.pth").unlink()
    why = execute(opscope, "why", "recording", cwd=tmp_path)
    if source == "wheel":  # which must hold the templates, the style and the script
        succeed(opscope, "report", "recording", "-o", "report.html", cwd=tmp_path)
        assert "<mark>torch.log(extent / ANCHOR)</mark>" in (tmp_path / "report.html").read_text("utf-8")

    assert execute(python, "-c", "import torch").returncode == 1
    assert (run.returncode, why.returncode) == (3, 3), run.stderr
    assert "size = torch.log(extent / ANCHOR)" in why.stdout
    assert why.stdout in run.stderr
