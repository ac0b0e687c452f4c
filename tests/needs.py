"""Works out from a test's source, fixtures and parameters which frameworks it imports or starts."""

import ast
import functools
import importlib.util
import inspect
import re
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parent
FRAMEWORKS = ("torch", "tensorflow", "jax")
# Each package, or fork server, and the framework that it loads.
LOADS = {name: name for name in FRAMEWORKS}
LOADS |= {"keras": "tensorflow", "flax": "jax", "optax": "jax"}
LOADS |= {"lightning": "torch", "transformers": "torch", "trainers": "torch", "simdevice": "torch"}
# These use private names of their framework, so they may be installed and yet fail to import on a new release.
_FRAGILE = {"flax.nnx"}

_IMPORT = re.compile(r"""(?:^|[;"']|\\n)\s*(?:import ((?:[\w.]+(?: as \w+)?, )*[\w.]+)|from ([\w.]+) import)""", re.M)
_KERAS_BACKEND = re.compile(r"KERAS_BACKEND\W+(\w+)")
_FORK = re.compile(r"""(?:\bfork\(|\bonce\(\s*\w+,|\bframework=)\s*(?:["'](\w+)["']|\w)""")


@functools.cache
def is_installed(module):
    return importlib.util.find_spec(module.partition(".")[0]) is not None


def missing_for(path):
    """The packages that a program or a test module imports, and that this environment lacks."""
    packages = {module.partition(".")[0] for module in _modules_of(path)} - {""}
    local = {entry.stem for folder in (TESTS, path.parent) for entry in folder.iterdir()}
    absent = sorted(name for name in packages - local if not is_installed(name))
    return absent or sorted(name for name in _FRAGILE & _modules_of(path) if not _can_import(name))


@functools.cache
def _can_import(module):
    return not subprocess.run([sys.executable, "-c", f"import {module}"], capture_output=True).returncode


def of_module(path):
    return set().union(*map(_loaded_by, _modules_of(path)))


def _modules_of(path):
    """What importing a file imports, also through the tests' own helpers."""
    found, waiting, seen = set(), [path], set()
    while waiting:
        if (file := waiting.pop()) not in seen:
            seen.add(file)
            for module in _imported_by(file):
                found.add(module)
                helpers = (folder / f"{module.replace('.', '/')}.py" for folder in (TESTS, file.parent))
                waiting += filter(Path.is_file, helpers)
    return found


def of_folder(path):
    return {name for name in FRAMEWORKS if f"{name}_capture" in path.relative_to(TESTS).parts}


def of_test(item):
    fixtures = [definitions[-1].func for definitions in item._fixtureinfo.name2fixturedefs.values()]
    source = "\n".join(map(_reached_from, [item.function, *fixtures]))
    parameters = list(item.callspec.params.values()) if hasattr(item, "callspec") else []
    found = {name for name in FRAMEWORKS if item.get_closest_marker(name)}
    found |= of_folder(item.path) | of_module(item.path) | _imported_in(f"{source}\n{parameters}")

    servers = _FORK.findall(source)
    found |= {LOADS[name] for name in servers if name in LOADS}
    if "run_preloaded(" in source and "framework=" not in source:
        found.add("torch")
    # Only here do parameters count: elsewhere, "jax" may be the name of a stored recording.
    if "" in servers or "run_script(" in source:
        found |= set().union(*map(_named_by, parameters))
    # A framework that is chosen while the test runs could be any.
    return found or (set(FRAMEWORKS) if "" in servers else set())


def _loaded_by(module):
    package = module.removeprefix("opscope.capture.").partition(".")[0]
    return {LOADS[package]} if package in LOADS else set()


def _imported_in(text):
    """Programs in strings count too."""
    modules = (module for match in _IMPORT.findall(text) for module in re.findall(r"[\w.]+", " ".join(match)))
    found = set().union(*map(_loaded_by, modules))
    if (backend := _KERAS_BACKEND.search(text)) and "import tensorflow" not in text:
        return found - {"tensorflow"} | _loaded_by(backend[1])
    return found


def _named_by(parameter):
    """A parameter such as "jax-jit" or {"framework": "jax"}, or the path of a program or of a page of examples."""
    if isinstance(parameter, Path) and parameter.is_file():
        text = parameter.read_text("utf-8", "replace")
        examples = filter(Path.is_file, (TESTS.parent / name for name in re.findall(r"examples/\w+\.py", text)))
        return _imported_in(text).union(*map(of_module, examples))
    name = parameter.get("framework") if isinstance(parameter, dict) else parameter
    return _loaded_by(name.partition("-")[0]) if isinstance(name, str) else set()


@functools.cache
def _imported_by(file):
    modules = []
    for statement in ast.parse(file.read_bytes()).body:
        if isinstance(statement, ast.Import):
            modules += [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            modules += [statement.module or "", *(f"{statement.module}.{alias.name}" for alias in statement.names)]
    return modules


@functools.cache
def _reached_from(start):
    """A function's source, with that of the helpers and the text of the constants that it names."""
    texts, waiting, seen = [], [start], set()
    while waiting:
        function = inspect.unwrap(waiting.pop())
        file = Path(function.__code__.co_filename) if inspect.isfunction(function) else Path()
        # The harness can start any framework, so it is the call that tells.
        if function in seen or not file.is_relative_to(TESTS) or file.name == "harness.py":
            continue
        seen.add(function)
        texts.append(inspect.getsource(function))
        values = list(map(function.__globals__.get, _names_in(function.__code__)))
        only_restores = any(inspect.isfunction(value) and value.__module__ == "stored" for value in values)
        for value in values:
            if isinstance(value, str | list | tuple | dict) and not only_restores:  # which does not run the program
                texts.append(repr(value))
            elif inspect.isfunction(value):
                waiting.append(value)
            elif inspect.isclass(value):
                waiting += filter(inspect.isfunction, vars(value).values())
    return "\n".join(texts)


def _names_in(code):
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if inspect.iscode(inner)))
