"""The only door from a recording into a script. What passes is a number, or a name or word that has been checked.

No string that passes can name a file, a host or a function, so even an op that would take one can do nothing with it.
"""

import builtins
import keyword
import math
import re
from collections.abc import Callable
from typing import Any

from opscope.recording.errors import OpscopeError

DTYPE = r"bool|u?int(8|16|32|64)|b?float16|float32|float64|complex64|complex128"

_NAME = r"[A-Za-z_][A-Za-z0-9_]{0,79}"
_EINSUM = r"(?:[A-Za-z, ]|\.\.\.){1,80}->(?:[A-Za-z ]|\.\.\.){0,40}"
_WORDS = """none sum prod mean max min amax amin multiply add floor trunc tanh constant reflect replicate circular same
    valid explicit symmetric linear lower higher midpoint nearest fro nuc l u reduced complete r gels gelsy gelsd gelss
    gesvd gesvdj gesvda backward forward ortho nhwc nchw ndhwc ncdhw"""
_SHOWN = 60


def refuse(what: str, value: Any) -> OpscopeError:
    return OpscopeError(f"cannot write a script: the recording has {ascii(value)[:_SHOWN]} for {what}")


def matching(pattern: str, value: Any, what: str) -> str:
    if not isinstance(value, str) or not re.fullmatch(pattern, value, re.ASCII):
        raise refuse(what, value)
    return value


def whole_number(value: Any, what: str) -> int:
    if type(value) is not int:
        raise refuse(what, value)
    return value


def dtype(value: Any) -> str:
    return matching(DTYPE, value, "a dtype")


def argument_name(value: Any) -> str:
    if keyword.iskeyword(name := matching(_NAME, value, "an argument's name")):
        raise refuse("an argument's name", value)
    return name


def variable_name(wanted: Any, taken: set[str]) -> str:
    """Like `wanted` if that is a plain word, and new among `taken`, to which it is added."""
    is_plain = isinstance(wanted, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,29}", wanted, re.ASCII)
    stem = wanted if is_plain and not (keyword.iskeyword(wanted) or hasattr(builtins, wanted)) else "x"
    name = next(own for own in (stem, *(f"{stem}_{n}" for n in range(2, len(taken) + 3))) if own not in taken)
    taken.add(name)
    return name


def literal(value: Any, other: Callable[[dict[str, Any]], str]) -> str:
    """The Python for a value of a recipe. `other` writes the objects that are no plain literals."""
    match value:
        case None | bool() | int():
            return repr(value)
        case float() if math.isfinite(value):
            return repr(value)
        case str() if value.lower() in _WORDS.split() and value.isascii():
            return f'"{value}"'
        case str():
            return f'"{matching(_EINSUM, value, "a string argument")}"'
        case list():
            return f"[{', '.join(literal(item, other) for item in value)}]"
        case {"tuple": list(items)}:
            return f"({', '.join(literal(item, other) for item in items)}{',' * (len(items) == 1)})"
        case {"float": word}:
            return f'float("{matching("nan|-?inf", word, "a number")}")'
        case {"complex": [real, imaginary]}:
            return f"complex({literal(real, other)}, {literal(imaginary, other)})"
        case dict():
            return other(value)
    raise refuse("an argument", value)
