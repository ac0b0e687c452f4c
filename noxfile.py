"""Runs the tests on other releases of the frameworks and of Python. It needs micromamba, which supplies the Pythons."""

import json
import sys
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import nox

nox.options.sessions = ["releases", "pythons", "installs", "table"]
nox.options.default_venv_backend = "micromamba"
nox.options.reuse_venv = "yes"

RESULTS = Path(__file__).parent / "build" / "releases"
TEST_TOOLS = ["hypothesis", "pexpect", "psutil", "pytest"]
NAMES = {"torch": "PyTorch", "jax": "JAX", "tensorflow": "TensorFlow"}
PACKAGES = {"torch": "torch", "jax": "jax", "tensorflow": "tensorflow-cpu"}
PYTHONS = ["3.11", "3.12", "3.13", "3.14", "3.15"]


class Release(NamedTuple):
    framework: str
    series: str
    python: str

    @property
    def id(self):
        return f"{self.framework}-{self.series}"


# The Python of each series. Together they give every framework most of its Pythons.
MATRIX = {
    "torch": {"2.6": "3.11", "2.7": "3.12", "2.8": "3.13", "2.9": "3.12", "2.10": "3.14", "2.12": "3.11"}
    | {"2.13": "3.12", "2.14": "3.13"},
    "jax": {"0.8": "3.11", "0.9": "3.12", "0.10": "3.11", "0.11": "3.13", "0.12": "3.14"},
    "tensorflow": {"2.17": "3.12", "2.18": "3.11", "2.19": "3.12", "2.20": "3.13", "2.21": "3.11", "2.22": "3.14"},
}
RELEASES = [Release(framework, *pair) for framework, pythons in MATRIX.items() for pair in pythons.items()]
# Installed with a framework, or with one series. An old TensorFlow gets the Keras of its day.
COMPANIONS = {
    "jax": ["flax", "optax"],
    "tensorflow": ["numpy<2.6"],  # TensorFlow 2.22 fails to import beside that release
    "tensorflow-2.17": ["keras==3.4.*"],
    "tensorflow-2.18": ["keras==3.6.*"],
    "tensorflow-2.19": ["keras==3.9.*"],
    "tensorflow-2.20": ["keras==3.11.*"],
}
# What CI runs: cases that cover eager and compiled code, faults and a healthy mask.
CORNERS = {
    "old": (Release("tensorflow", "2.17", "3.12"), ["tf_eager_heading", "tf_fit_features", "tf_masked_max"]),
    "new": (Release("jax", "0.12", "3.14"), ["jax_eager_correlation", "jax_scan_euler", "jax_causal_jit"]),
}


def each(releases):
    return nox.parametrize("python,release", [nox.param(own.python, own, id=id) for id, own in releases.items()])


@nox.session
@each({release.id: release for release in RELEASES})
def releases(session, release):
    """The conformance suite and the cases, in both modes."""
    install(session, release)
    measure(session, release.id, "--thorough", "tests/conformance", "tests/test_cases.py")
    if release.framework == "torch":  # whose loader is known by private names
        pytest(session, "--thorough", "tests/causes/test_rows.py")


@nox.session(python=PYTHONS)
def pythons(session):
    """The tests that need no framework."""
    install_quickly(session, "--editable", ".", *TEST_TOOLS)
    measure(session, f"python-{session.python}", "--quick")


@nox.session(python=["3.11", "3.12"])
def installs(session):
    """pip's choices beside NumPy 1, on the Pythons that have it."""
    install_quickly(session, "--editable", ".", *TEST_TOOLS)
    pytest(session, "--thorough", "tests/test_install.py", "-k", "oldest_tensorflow")


@nox.session
@each({name: release for name, (release, _) in CORNERS.items()})
def corners(session, release):
    """A few cases in both modes, and the tests of what reads bytecode."""
    install(session, release)
    chosen = " or ".join([*dict(CORNERS.values())[release], "control_flow"])
    pytest(session, "--thorough", "tests/test_cases.py", "tests/test_control_flow.py", "-k", chosen)


@nox.session(python=False)
def table(session):
    """What passed, from the results that the other sessions have left."""
    print_head("Framework", "Release", "Python", "Conformance", "Cases in trace mode", "Cases in guard mode")
    for release in RELEASES:
        versions, tests = results(release.id)
        known = versions.get(PACKAGES[release.framework], release.series), versions.get("python", release.python)
        conformance = [test for test in tests if "conformance" in test.get("classname")]
        cases = [test for test in tests if test not in conformance]
        modes = ([test for test in cases if test.get("name").endswith(f"-{mode}]")] for mode in ("trace", "guard"))
        print_row(NAMES[release.framework], *known, *map(tally, (conformance, *modes)))
    print()
    print_head("Python", "Tests that need no framework")
    for python in PYTHONS:
        versions, tests = results(f"python-{python}")
        print_row(versions.get("python", python), tally(tests))


def install(session, release):
    """As a user would: the framework first, and then opscope, by pip, which must leave it working."""
    if release.framework == "torch":  # PyPI has only builds for CUDA, of gigabytes each
        session.conda_install(f"pytorch={release.series}=cpu*", channel="conda-forge", auto_offline=False)
    else:
        companions = [*COMPANIONS.get(release.framework, ()), *COMPANIONS.get(release.id, ())]
        install_quickly(session, f"{PACKAGES[release.framework]}=={release.series}.*", *companions)
    session.install("--no-compile", "--editable", ".", *TEST_TOOLS)
    session.run("pip", "check", silent=True)


def install_quickly(session, *requirements):
    uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", Path(session.bin, "python")]
    session.run_install(*uv, *requirements, external=True)


def pytest(session, *arguments):
    own = f"--basetemp={session.create_tmp()}/pytest", "-p", "no:cacheprovider"
    session.run("pytest", "-q", "--installed", *own, *arguments, *session.posargs)


def measure(session, name, *arguments):
    """Runs tests, and keeps their outcomes with the versions that they ran on."""
    RESULTS.mkdir(parents=True, exist_ok=True)
    if (listing := session.run("pip", "list", "--format=json", silent=True, stderr=None)) is None:
        return  # under --install-only
    versions = {package["name"].replace("_", "-"): package["version"] for package in json.loads(listing)}
    versions["python"] = session.run("python", "--version", silent=True).split()[1]
    (RESULTS / f"{name}.json").write_text(json.dumps(versions))
    (RESULTS / f"{name}.xml").unlink(missing_ok=True)
    pytest(session, f"--junit-xml={RESULTS / name}.xml", *arguments)


def results(name):
    if not (report := RESULTS / f"{name}.xml").exists():
        return {}, []
    return json.loads((RESULTS / f"{name}.json").read_text()), list(ElementTree.parse(report).iter("testcase"))


def tally(tests):
    ran = [test for test in tests if test.find("skipped") is None]
    passed = [test for test in ran if test.find("failure") is None and test.find("error") is None]
    return f"{len(passed)} of {len(ran)}" if ran else "not run"


def print_head(*names):
    print_row(*names)
    print("|---" * len(names) + "|")


def print_row(*cells):
    print("|", " | ".join(cells), "|")
