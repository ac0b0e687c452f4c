"""Replaces functions of other packages for the length of a recording, so that the program cannot tell."""

import copy
import functools
import inspect
import operator
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import ClassMethodDescriptorType, FunctionType, ModuleType
from typing import Any

import wrapt

Function = Callable[..., Any]

_INHERITED = object()
_OWN_PACKAGE = __name__.partition(".")[0] + "."
# What each wrapper replaced, once its patch has ended. Patches of one name need not end in order.
_ended: weakref.WeakKeyDictionary[Function, Any] = weakref.WeakKeyDictionary()


def patch(undo: ExitStack, owner: Any, name: str, around: Function) -> None:
    """Make `owner.name(...)` call `around(original, ...)` until `undo` is closed.

    A class method or a property is patched as its plain function, whose first argument is the class or the instance.
    A module's function is also replaced wherever it has been imported under the same name.
    """
    is_patched = [True]  # someone may keep the wrapper, or put their own around it

    def wrap(original: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs) if is_patched else original(*args, **kwargs)

        return wrapper

    substitute(undo, owner, name, wrap)
    undo.callback(is_patched.clear)


def substitute(undo: ExitStack, owner: Any, name: str, wrap: Callable[[Function], Function]) -> None:
    """Like `patch`, with one frame fewer. What `wrap` makes of the original has to go on working afterwards."""
    own = vars(owner).get(name, _INHERITED)
    is_dressed = isinstance(own, classmethod | ClassMethodDescriptorType | staticmethod | property)
    original, dress = _undressed(own if is_dressed else getattr(owner, name))
    wrapper = wrap(original)

    def restore() -> None:
        _ended[wrapper] = earlier = own
        while isinstance(earlier, FunctionType) and earlier in _ended:
            earlier = _ended[earlier]
        if vars(owner).get(name) is replacement:
            _replace(owner, name, replacement, earlier)

    disguise(wrapper, original)
    _replace(owner, name, own, replacement := dress(wrapper))
    undo.callback(restore)
    if own is _INHERITED or not isinstance(original, FunctionType):
        # Pickle finds a function by its name, and the original's may lead to a base class or to nothing.
        home = (owner.__module__, f"{owner.__qualname__}.{name}") if isinstance(owner, type) else (owner.__name__, name)
        wrapper.__module__, wrapper.__qualname__ = home
    elif isinstance(own, classmethod):  # cloudpickle takes the method apart, and would copy a function it cannot find
        wrapper.__qualname__ += ".__func__"


def overlay(undo: ExitStack, owner: type | ModuleType, name: str, descriptor: object) -> None:
    """Puts it in the place of the owner's own function, unless someone has replaced it in turn by the end."""
    beneath = vars(owner)[name]

    def restore() -> None:
        if vars(owner).get(name) is descriptor:
            setattr(owner, name, beneath)

    setattr(owner, name, descriptor)
    undo.callback(restore)


def patch_item(undo: ExitStack, table: dict[Any, Any], key: Any, around: Function) -> None:
    """Like `patch`, for a function that a framework keeps in a table of rules."""
    original = table[key]
    table[key] = functools.partial(around, original)
    undo.callback(table.__setitem__, key, original)


def after_import(undo: ExitStack, name: str, hook: Callable[[ModuleType], object]) -> None:
    """Call `hook` with the module once it has been imported, unless `undo` is closed first."""
    hooks = [hook]
    undo.callback(hooks.clear)
    wrapt.register_post_import_hook(lambda module: hooks and hooks[0](module), name)


def disguise(wrapper: Any, original: Function) -> None:
    """Give `wrapper` the name and the signature of `original`."""
    functools.update_wrapper(wrapper, original)
    if not hasattr(original, "__wrapped__"):  # which `signature` follows, and `getfullargspec` does not
        with suppress(TypeError, ValueError):  # most functions in C have none
            wrapper.__signature__ = inspect.signature(original)


class StandIn(wrapt.FunctionWrapper):  # type: ignore[misc, type-arg, unused-ignore]
    """For one callable of the program's, such as a hook. A copy or a pickle of it is one of the original."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ((self.__wrapped__,), 0)

    def __copy__(self) -> Any:
        return copy.copy(self.__wrapped__)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)


def _undressed(attribute: Any) -> tuple[Function, Callable[[Function], Any]]:
    """The function within an attribute, and what makes such an attribute of another function."""
    if isinstance(attribute, classmethod | staticmethod):
        return attribute.__func__, type(attribute)
    if isinstance(attribute, ClassMethodDescriptorType):  # written in C, and called with the class first
        return attribute, classmethod
    if isinstance(attribute, property) and attribute.fget:
        return attribute.fget, attribute.getter
    return attribute, lambda function: function


def _replace(owner: Any, name: str, old: Any, new: Any) -> None:
    delattr(owner, name) if new is _INHERITED else setattr(owner, name, new)
    if isinstance(owner, ModuleType) and new is not _INHERITED:
        for names in _namespaces(tuple(map(id, list(sys.modules.values())))):
            if name in names and names[name] is old:
                names[name] = new


@functools.lru_cache(maxsize=1)
def _namespaces(_module_ids: tuple[int, ...]) -> list[dict[str, Any]]:
    """Of the program's modules. There are thousands, and each of a hundred patches looks through them."""
    return [
        object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module
        for name, module in list(sys.modules.items())
        if issubclass(type(module), ModuleType) and not name.startswith(_OWN_PACKAGE)
    ]
