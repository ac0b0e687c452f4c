"""Which tensors the user wants to see, and how much of each."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass

from opscope.recording.errors import OpscopeError

VALUE, SUMMARY, NAN_COUNT = "value", "summary", "nan_count"
_MOST_COMPARED = 5000


@dataclass(frozen=True)
class Watch:
    """Asks for the tensors that meet every condition given.

    `node` is the exact name of an op, and `slot` one of its outputs; `Watch("split:1")` gives both. The others are
    regexes, which match from the start of the tensor's name, its op type or its dtype, and a `deny_` one must not
    match. All but `node` and `slot` are given by keyword, and each may be left out. `keep` is one or more of
    `"value"`, the default, `"summary"` and `"nan_count"`: see docs/watches.md.
    """

    __module__ = "opscope"

    node: str | None = None
    slot: int | None = None
    _: KW_ONLY
    name: str | None = None
    op: str | None = None
    dtype: str | None = None
    deny_name: str | None = None
    deny_op: str | None = None
    deny_dtype: str | None = None
    keep: str | Iterable[str] = VALUE

    def __post_init__(self) -> None:
        if self.slot is None and (match := re.fullmatch(r"(.+):(\d+)", self.node or "")):
            object.__setattr__(self, "node", match[1])
            object.__setattr__(self, "slot", int(match[2]))
        if self.slot is not None and (not isinstance(self.slot, int) or self.slot < 0):
            raise OpscopeError(f"the slot of a watch is a number from 0, not {self.slot!r}")
        keep = (self.keep,) if isinstance(self.keep, str) else tuple(self.keep)
        if not keep or not set(keep) <= {VALUE, SUMMARY, NAN_COUNT}:
            raise OpscopeError(f"a watch keeps one or more of 'value', 'summary' and 'nan_count', not {self.keep!r}")
        object.__setattr__(self, "keep", keep)
        for pattern in (self.name, self.op, self.dtype, self.deny_name, self.deny_op, self.deny_dtype):
            try:
                re.compile(pattern or "")
            except re.error as error:
                raise OpscopeError(f"the watch {pattern!r} is not a regular expression: {error}") from None

    def __str__(self) -> str:
        given = {key: value for key, value in vars(self).items() if value is not None and key != "keep"}
        if self.node is not None and set(given) <= {"node", "slot"}:
            return tensor_name(self.node, self.slot)
        if self.name is not None and len(given) == 1:
            return self.name
        return ", ".join(f"{key}={value}" for key, value in given.items())


Watches = str | Watch | Iterable[str | Watch] | None


def parse_watches(watches: Watches) -> tuple[Watch, ...]:
    given = [watches] if isinstance(watches, str | Watch) else watches or ()
    return tuple(watch if isinstance(watch, Watch) else Watch(name=watch) for watch in given)


def tensor_name(node: str, slot: int | None) -> str:
    return node if slot is None else f"{node}:{slot}"


def matches(watch: Watch, node: str, slot: int | None, op: str, dtype: str | None) -> bool:
    texts = tensor_name(node, slot), op, dtype or ""
    allowed = zip((watch.name, watch.op, watch.dtype), texts, strict=True)
    denied = zip((watch.deny_name, watch.deny_op, watch.deny_dtype), texts, strict=True)
    return (
        watch.node in (None, node)
        and watch.slot in (None, slot)
        and all(pattern is None or re.match(pattern, text) for pattern, text in allowed)
        and not any(pattern is not None and re.match(pattern, text) for pattern, text in denied)
    )


def matched_nothing(watch: Watch, names: Iterable[str]) -> str:
    """The warning for a watch that met none of these tensors."""
    word, names = watch.node or (watch.name or "").strip(".*^$"), list(dict.fromkeys(names))
    near = [name for name in names if word and word in name][:3]
    near = near or difflib.get_close_matches(word, names[:_MOST_COMPARED])
    rule = "" if watch.node else " (it must match from the start of the name)" if watch.name else ""
    return f"the watch {str(watch)!r} matched no tensor{rule}" + (f"; near names: {', '.join(near)}" if near else "")


def not_replayed(watch: Watch) -> str:
    """The warning for a watch in a healthy run of guard mode."""
    reason = "in guard mode it applies only to the steps that are replayed. Trace mode watches every step"
    return f"the watch {str(watch)!r} kept nothing: {reason}"
