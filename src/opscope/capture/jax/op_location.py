"""Where in the program an op belongs, from the traceback and the name stack that JAX keeps with it."""

import os
from typing import Any, NamedTuple

from opscope.capture.jax import private
from opscope.capture.stacks import CALLERS, Frame, Stacks
from opscope.recording.vocabulary import Owner

LOSS_SCOPE = "opscope.loss"
WEIGHT_SCOPE = "opscope.weight"  # within that of a loss, and followed by the path of a differentiated argument
ALLOWED_SCOPE = "opscope.allow"
_FORWARDERS = ("op", "meth", "__call__", "wrapped", "wrapper")
_OPTIMIZERS = tuple(path.replace("/", os.sep) for path in ("/optax/", "/keras/src/optimizers/"))
_OBJECTIVES = tuple(path.replace("/", os.sep) for path in ("/optax/losses/", "/optax/projections/"))


class Where(NamedTuple):
    frames: tuple[Frame, ...] = ()
    scopes: tuple[str, ...] = ()
    function: str | None = None  # the function of JAX's library that the program called
    is_in_library: bool = False  # within a jitted one, whose equations may have been traced for another caller
    is_differentiated: bool = False
    is_transposed: bool = False
    is_recomputed: bool = False
    is_loss: bool = False
    is_allowed: bool = False
    weight: str | None = None

    @property
    def callers(self) -> tuple[Frame, ...]:
        return tuple(frame for frame in self.frames if frame.file.owner != Owner.FRAMEWORK)

    @property
    def is_in_optimizer(self) -> bool:
        paths = [frame.file.path for frame in self.frames if frame.file.owner == Owner.LIBRARY]
        is_within = any(part in path for path in paths for part in _OPTIMIZERS)
        return is_within and not self.is_differentiated and not any(part in paths[-1] for part in _OBJECTIVES)

    def at(self, frames: tuple[Frame, ...]) -> "Where":
        """Further in, by the frames of a traceback. JAX's begin at the function being traced, or else at the top."""
        if not any(frame.file.owner in CALLERS for frame in frames):
            return self._replace(frames=self.frames + frames, function=self.function or _function(frames))
        if self.is_in_library:
            return self
        is_whole = bool(self.frames) and frames[0].code is self.frames[0].code
        return self._replace(frames=frames if is_whole else self.callers + frames, function=_function(frames))

    def named(self, name_stack: Any) -> "Where":
        where = self
        for name, is_transformation in private.names_in(name_stack):
            if is_transformation:
                where = where._replace(
                    is_differentiated=where.is_differentiated or name == "jvp",
                    is_transposed=where.is_transposed or name == "transpose",
                )
            elif name == private.RECOMPUTED:
                where = where._replace(is_transposed=False, is_recomputed=True)
            elif name == LOSS_SCOPE:
                where = where._replace(is_loss=True)
            elif name.startswith(WEIGHT_SCOPE):
                where = where._replace(weight=name.removeprefix(WEIGHT_SCOPE))
            elif name == ALLOWED_SCOPE:
                where = where._replace(is_allowed=True)
            elif "->" not in name and not self.is_in_library:  # einsum names a scope after its subscripts
                where = where._replace(scopes=(*where.scopes, name))
        return where

    def within(self, caller: "Where") -> "Where":
        """An op of a compiled function, as called from `caller`."""
        return self._replace(
            frames=caller.at(self.frames).frames,
            scopes=caller.scopes + self.scopes,
            is_differentiated=self.is_differentiated or caller.is_differentiated,
        )


class Tracebacks:
    """Callers hold the session's lock."""

    def __init__(self, stacks: Stacks) -> None:
        self._stacks = stacks
        self._known: dict[Any, tuple[Frame, ...]] = {}

    def frames(self, traceback: Any) -> tuple[Frame, ...]:
        """The program's frames, and then those of the library function that it called. The rest only transform it."""
        if traceback not in self._known:
            frames: list[Frame] = []
            called: list[Frame] = []
            is_in_machinery = False
            for code, offset in reversed(self._stacks.within_program(private.raw_frames(traceback))):
                if not code.co_filename.startswith(private.FOLDER):
                    called.append(frame := self._stacks.frame_of(code, offset))
                    if frame.file.owner in CALLERS:
                        frames += (frame for frame in called if frame.file.owner != Owner.FRAMEWORK)
                        called, is_in_machinery = [], False
                elif not code.co_filename.startswith(private.LIBRARY):
                    is_in_machinery |= code.co_filename != private.BOUNDARY
                elif not is_in_machinery:
                    called.append(self._stacks.frame_of(code, offset))
            self._known[traceback] = (*frames, *(frame for frame in called if frame.file.owner == Owner.FRAMEWORK))
        return self._known[traceback]


def is_library_function(jaxpr: Any) -> bool:
    return private.source_file(jaxpr).startswith(private.LIBRARY)


def _function(frames: tuple[Frame, ...]) -> str | None:
    names = (frame.code.co_name for frame in frames if frame.file.owner == Owner.FRAMEWORK)
    name = next((name for name in names if name not in _FORWARDERS), "")
    return None if name.startswith(("_operator", "deferring_binary_op", "<")) else name.strip("_") or None
