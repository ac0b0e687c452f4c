"""Finds every attribute that a recording replaces, and prints how each can be told from its original."""

import copy
import importlib
import inspect
import json
import multiprocessing.process  # noqa: F401  # imported, so that its patches are seen
import pickle
import re
import sys
from importlib.util import find_spec
from types import ModuleType

import opscope

PICKLERS = {name: importlib.import_module(name).dumps for name in ("pickle", "cloudpickle") if find_spec(name)}
PRIVATE_PATH = re.compile(r"\._(?!api)|\.(python|src)\b|^opscope|^__m")
# A TensorFlow dataset may still run a rewritten function, or be exported.
OUTLIVE_THE_RECORDING = re.compile(r"\.call_function$|\.gen_(experimental_)?dataset_ops\.")
LOADED_LATE = {"torch": ["torch.distributed.pipelining.schedules"], "tensorflow": [], "jax": ["jax.numpy"]}


def namespaces():
    modules = [item for name, item in list(sys.modules.items()) if not name.startswith(("opscope", "__m"))]
    modules = [module for module in modules if issubclass(type(module), ModuleType)]
    classes = [item for module in modules for item in list(vars(module).values()) if issubclass(type(item), type)]
    return list({id(owner): owner for owner in modules + classes}.values())


def function_in(attribute):
    kind = type(attribute)
    if kind.__name__ == "ModuleCall":  # the native tap's
        return attribute.__get__(None, object)
    return attribute.fget if kind is property else attribute.__func__ if kind is classmethod else attribute


def is_ours(attribute):
    function = function_in(attribute)
    return type(function) is type(is_ours) and function.__code__.co_filename.startswith(opscope.__path__[0])


def attempt(function, *args):
    try:
        return function(*args)
    except Exception:
        return None


def traits(owner, name):
    """What a program can see. None stands for an error."""
    found = getattr(owner, name)
    seen = {label: getattr(found, label, None) for label in ("__name__", "__doc__")}
    seen |= {tool.__name__: attempt(tool, found) for tool in (inspect.signature, inspect.getfullargspec)}
    seen |= {tool.__name__: attempt(lambda tool: tool(found) == found, tool) for tool in (copy.copy, copy.deepcopy)}
    for label, dumps in PICKLERS.items():
        data = attempt(dumps, found)
        seen[label] = data and b"opscope" not in data and attempt(pickle.loads, data) == found
    return seen


def is_public(owner, name):
    if name.startswith("_") and name != "__init__":
        return False
    modules = [module for path, module in list(sys.modules.items()) if not PRIVATE_PATH.search(path)]
    exported = (item for module in modules for item in list(getattr(module, "__dict__", {}).values()))
    if isinstance(owner, type):
        return any(issubclass(type(item), type) and owner in item.__mro__ for item in exported)
    return any(item is vars(owner)[name] for item in exported)


def refused_keywords(wrapper):
    """The names of the original's arguments, if our hook does not know them."""
    around = inspect.getclosurevars(wrapper).nonlocals.get("around")
    signature = attempt(inspect.signature, wrapper)
    if around is None or signature is None:
        return []
    plain = [item.name for item in signature.parameters.values() if item.kind is item.POSITIONAL_OR_KEYWORD]
    receiver = plain[:1] if plain[:1] in (["self"], ["cls"]) else []
    named = dict.fromkeys(plain[len(receiver) :])
    return [] if attempt(lambda: inspect.signature(around).bind_partial(None, *receiver, **named)) else list(named)


def exercise(framework):
    """Some patches are made only once there is a non-finite value."""
    if framework == "jax":
        with opscope.allow():
            sys.modules["jax.numpy"].log(-1.0)


def main(framework, mode):
    for module in LOADED_LATE[framework]:
        importlib.import_module(module)
    before = [(owner, dict(vars(owner))) for owner in namespaces()]
    with opscope.record("recording", mode=mode, keep_going=True):
        exercise(framework)
        patches = [
            (owner, name, new, old.get(name))
            for owner, old in before
            for name, new in list(vars(owner).items())
            if new is not old.get(name) and is_ours(new)
        ]
        during = [traits(owner, name) for owner, name, _, _ in patches]
        pickles = [attempt(pickle.dumps, getattr(owner, name)) for owner, name, _, _ in patches]
        kept = [(owner, dict(vars(owner))) for owner, _ in before if isinstance(owner, ModuleType)]
    report = {}
    for (owner, name, new, old), seen, data in zip(patches, during, pickles, strict=True):
        plain, label = traits(owner, name), f"{owner.__name__}.{name}"
        flaws = [trait for trait in plain if plain[trait] and plain[trait] != seen[trait]]
        flaws += [f"alias in {module.__name__}" for module, names in kept if old and names.get(name) is old]
        flaws += [f"keyword {word}" for word in refused_keywords(function_in(new)) if is_public(owner, name)]
        flaws += ["not restored"] * (vars(owner).get(name) is not old and not OUTLIVE_THE_RECORDING.search(label))
        flaws += ["loads as another"] * bool(plain["pickle"] and attempt(pickle.loads, data) != getattr(owner, name))
        report[label] = flaws
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
