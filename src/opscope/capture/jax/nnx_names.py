"""Gives the state of a Flax NNX object its own paths, where `nnx.jit` has passed it on as a numbered list."""

import re
import sys
import traceback
from contextlib import suppress
from typing import Any

import jax

_NUMBERED = re.compile(r"\.states\[\d+\]\[\d+\].*")


def with_paths(names: list[str]) -> list[str]:
    """Such as `model.router.kernel` for `model.states[0][3]`. They stay as they are unless `nnx.jit` is calling."""
    numbered = [at for at, name in enumerate(names) if _NUMBERED.search(name)]
    with suppress(AttributeError, KeyError, StopIteration, TypeError, ValueError):
        paths = dict(zip(numbered, _paths_in_call() if numbered else (), strict=True))
        return [_NUMBERED.sub("", name) + paths[at] if paths.get(at) else name for at, name in enumerate(names)]
    return names


def _paths_in_call() -> list[str]:
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "__call__")
    given = next(own.f_locals for own in frames if str(own.f_globals.get("__name__")).startswith("flax.nnx.transforms"))
    nnx, paths = sys.modules["flax.nnx"], dict[int, str]()
    for node in jax.tree.leaves((given["args"], given["kwargs"]), is_leaf=nnx.graph.is_graph_node):
        for path, variable in nnx.to_flat_state(nnx.state(node)) if nnx.graph.is_graph_node(node) else ():
            for leaf in jax.tree.leaves(variable):
                paths.setdefault(id(leaf), "".join(map(_step, path)))
    leaves = jax.tree.leaves_with_path((given["pure_args"], given["pure_kwargs"]))
    return [paths.get(id(leaf), "") for path, leaf in leaves if _NUMBERED.search(jax.tree_util.keystr(path))]


def _step(key: Any) -> str:
    return f".{key}" if isinstance(key, str) else f"[{key}]"
