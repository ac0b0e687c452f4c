"""Writes api.md from the docstrings of `opscope.__all__`, and of every type that their signatures lead to.

It reads the source, so that a field keeps its comment and an annotation its spelling.
"""

import ast
import functools
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import opscope

SOURCE = Path(__file__).parents[1] / "src"
PAGE = Path(__file__).with_name("api.md")
_WIDTH = 110
_HEAD = """\
# Python API

<!-- `make api` writes this page from the docstrings. -->

For examples, see [recording](recording.md#from-python) and [reading](reader-api.md) from Python.
"""
_RESULTS = """\
## Results

These are the types in the signatures above. A result is frozen, and also has the fields of its base class. Its fields
are the keys that the [commands](commands.md) print with `--json`. `None` means not measured or not known, never zero
or healthy. A time that is a whole number is in nanoseconds.
"""


class Definition(NamedTuple):
    name: str
    module: str
    node: ast.ClassDef | ast.FunctionDef | ast.Assign


@functools.cache
def _source(module: str) -> tuple[list[str], ast.Module]:
    path = SOURCE.joinpath(*module.split("."))
    text = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text("utf-8")
    return text.splitlines(), ast.parse(text)


def _find(module: str, name: str) -> Definition | None:
    """What `name` means in `module`, if opscope defines it. A dotted name begins with an imported module."""
    tree, (first, _, rest) = _source(module)[1], name.partition(".")
    for node in tree.body:
        if name == (ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else getattr(node, "name", None)):
            return Definition(name, module, node)
    for node in ast.walk(tree):
        is_own_import = isinstance(node, ast.ImportFrom) and node.module.startswith("opscope")
        if is_own_import and first in (alias.name for alias in node.names):
            return _find(f"{node.module}.{first}", rest) if rest else _find(node.module, name)
    return None


def _spelt(node: ast.expr) -> str:
    """Without the quotes of a forward reference."""
    return re.sub(r"'([A-Z][^']*|pyarrow\.\w+)'", r"\1", ast.unparse(node)).replace("'", '"')


def _mentioned(module: str, annotations: list[ast.expr | None]) -> list[Definition]:
    names = re.findall(r'(?<![\w."])[A-Z]\w*', " ".join(map(_spelt, filter(None, annotations))))
    return list(filter(None, (_find(module, name) for name in dict.fromkeys(names))))


def _annotations(function: ast.FunctionDef) -> list[ast.expr | None]:
    return [*(node.annotation for node in ast.walk(function.args) if isinstance(node, ast.arg)), function.returns]


def _signature(name: str, function: ast.FunctionDef) -> str:
    def spelt(argument: ast.arg, default: ast.expr | None = None) -> str:
        return f"{argument.arg}: {_spelt(argument.annotation)}" + (f" = {_spelt(default)}" if default else "")

    if "property" in map(ast.unparse, function.decorator_list):
        return f"{name}: {_spelt(function.returns)}"
    own = function.args
    defaults = [None] * (len(own.args) - len(own.defaults)) + own.defaults
    words = [spelt(*pair) for pair in zip(own.args, defaults, strict=True) if pair[0].arg not in ("self", "cls")]
    words += ["*", *map(spelt, own.kwonlyargs, own.kw_defaults)] if own.kwonlyargs else []
    words += [f"**{spelt(own.kwarg)}"] if own.kwarg else []
    is_block = "contextmanager" in map(ast.unparse, function.decorator_list)
    result = "" if is_block or _spelt(function.returns) == "None" else f" -> {_spelt(function.returns)}"
    line = f"{name}({', '.join(words)}){result}"
    return line if len(line) <= _WIDTH else "".join([f"{name}(\n", *(f"    {word},\n" for word in words), ")", result])


def _field(module: str, node: ast.AnnAssign | ast.Assign) -> str:
    comment = _source(module)[0][node.end_lineno - 1].encode()[node.end_col_offset :].decode()
    if isinstance(node, ast.Assign):
        return f"{ast.unparse(node.targets[0])} = {_spelt(node.value)}{comment}"
    return f"{ast.unparse(node.target)}: {_spelt(node.annotation)}{comment}"


def _namesakes(own: Definition) -> list[Definition]:
    """The classes that it extends under the same name, and which a user sees as one with it."""
    bases = filter(None, (_find(own.module, ast.unparse(base)) for base in own.node.bases))
    return [base for base in bases if base.name == own.name]


def _members(own: Definition) -> dict[str, Definition]:
    inherited = next(map(_members, _namesakes(own)), {})
    methods = [node for node in own.node.body if isinstance(node, ast.FunctionDef) and node.name not in inherited]
    return inherited | {node.name: Definition(f"{own.name}.{node.name}", own.module, node) for node in methods}


def _docstring(own: Definition) -> str:
    text = "" if isinstance(own.node, ast.Assign) else ast.get_docstring(own.node) or ""
    return re.sub(r"\bdocs/([\w-]+\.md(?:#[\w-]+)?)", r"[\1](\1)", text)


def _links(definitions: list[Definition]) -> str:
    return ", ".join(dict.fromkeys(f"[{own.name}](#{own.name.lower()})" for own in definitions))


def _entry(level: int, own: Definition, code: str, text: str, types: list[Definition]) -> str:
    links = _links([one for one in types if one.name != own.name.partition(".")[0]])
    parts = f"{'#' * level} {own.name}", f"```python\n{code}\n```", text, links and f"Types: {links}."
    return "\n\n".join(filter(None, parts)) + "\n"


def _describe(own: Definition, level: int, *, is_exported: bool = False) -> Iterator[tuple[str, list[Definition]]]:
    """Its entry and those of its methods, each with the types that it mentions."""
    name, text = f"opscope.{own.name}" if is_exported else own.name, _docstring(own)
    members = _members(own) if isinstance(own.node, ast.ClassDef) else {}
    if isinstance(own.node, ast.FunctionDef):
        code, types = _signature(name, own.node), _mentioned(own.module, _annotations(own.node))
    elif isinstance(own.node, ast.Assign):
        code, types = _field(own.module, own.node), _mentioned(own.module, [own.node.value])
    else:
        bases = [base for base in own.node.bases if isinstance(base, ast.Name | ast.Subscript)]
        fields = [node for node in own.node.body if isinstance(node, ast.AnnAssign | ast.Assign)]
        fields = [node for node in fields if not _field(own.module, node).startswith("_")]
        types = _mentioned(own.module, [*bases, *(getattr(node, "annotation", None) for node in fields)])
        code = f"class {name}({', '.join(map(_spelt, bases))})".removesuffix("()")
        if is_exported and not bases and (maker := members.get("__init__")):
            code = f"class {_signature(name, maker.node)}"
            types += _mentioned(maker.module, _annotations(maker.node))
        code += "".join(f"\n    {_field(own.module, node)}" for node in fields)
        text = text or next((_docstring(base) for base in _namesakes(own)), "")
    yield _entry(level, own, code, text, types), types
    for key, member in members.items():
        if is_exported and not key.startswith("_"):
            yield from _describe(member, level + 1)


def page() -> str:
    exported = [_find("opscope", name) for name in sorted(opscope.__all__, key=str.lower) if not name.startswith("_")]
    seen = {base.node for own in exported if isinstance(own.node, ast.ClassDef) for base in _namesakes(own)}
    seen |= {own.node for own in exported}
    entries, results = [], []

    def follow(types: list[Definition]) -> None:
        for own in types:
            if own.node not in seen:
                seen.add(own.node)
                for text, inner in _describe(own, 3):
                    results.append(text)
                    follow(inner)

    for own in exported:
        for text, types in _describe(own, 2, is_exported=True):
            entries.append(text)
            follow(types)
    index = textwrap.fill(f"{_links(exported)}, and their [results](#results).", _WIDTH)
    return "\n".join([_HEAD, f"{index}\n", *entries, _RESULTS, *sorted(results)])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
