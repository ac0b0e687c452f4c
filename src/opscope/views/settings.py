"""The user's own settings, kept as JSON in their configuration folder."""

import json
import os
from pathlib import Path

from opscope.recording.errors import OpscopeError, file_errors
from opscope.recording.layout import write_json

_DEFAULTS: dict[str, int] = {"graph_recursion_depth": 20, "mouse_mode": True}
_TRUTHS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


def settings() -> dict[str, int]:
    """A setting that is missing or damaged has its default."""
    try:
        stored = dict(json.loads(_path().read_bytes()))
    except (OSError, ValueError, TypeError):
        stored = {}
    return {name: stored[name] if type(stored.get(name)) is type(value) else value for name, value in _DEFAULTS.items()}


def change_setting(name: str, text: str) -> None:
    if name not in _DEFAULTS:
        raise OpscopeError(f"no setting is named {name!r}; there are {' and '.join(_DEFAULTS)}")
    value: int
    if isinstance(_DEFAULTS[name], bool):
        if text.lower() not in _TRUTHS:
            raise OpscopeError(f"{name} must be true or false, not {text!r}")
        value = _TRUTHS[text.lower()]
    elif not text.isdecimal() or not (value := int(text)):
        raise OpscopeError(f"{name} must be a whole number from 1 up, not {text!r}")
    with file_errors("write", _path()):
        _path().parent.mkdir(parents=True, exist_ok=True)
        write_json(_path(), settings() | {name: value})


def _path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "opscope", "config.json")
