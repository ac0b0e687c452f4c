"""A live program that waits at a breakpoint. It says why in a file, and reads the user's answer from the same file."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from opscope.recording.errors import OpscopeError
from opscope.recording.filters import HAS_INF_OR_NAN
from opscope.views.command_table import Request


@dataclass(frozen=True)
class Pause:
    file: Path
    reason: str
    tensor: str | None
    step: int
    filters: list[str]

    @classmethod
    def read(cls, file: Path) -> "Pause":
        try:
            said = json.loads(file.read_bytes())
            return cls(file, said["reason"], said["tensor"], said["step"], list(said["filters"]))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise OpscopeError(f"cannot read why the program paused from {file}: {error}") from None

    @property
    def stops(self) -> list[str]:
        """What `run -f` takes, besides `step=N`."""
        return list(dict.fromkeys(["fault", HAS_INF_OR_NAN, *self.filters]))

    def answer(self, request: Request | None) -> None:
        """Pass on `run`, `pdb` or `exit`. None lets the program go on without further pauses."""
        if request is None:
            self.file.write_text(json.dumps({"action": "detach"}))
            return
        until = request.options.get("till_filter_pass")
        if until is not None and until not in self.stops and not re.fullmatch("step=[0-9]+", until):
            raise OpscopeError(f"no filter is named {until!r}; there are {', '.join(self.stops)} and step=N")
        times = request.options.get("times", 1)
        self.file.write_text(json.dumps({"action": request.command.name, "times": times, "filter": until}))


def leave(request: Request, pause: Pause | None) -> None:
    """Act on a command that ends the prompt. Raises if it cannot, and then the prompt goes on."""
    if pause is not None:
        pause.answer(request)
    elif request.command.live:
        raise OpscopeError(f"{request.command.name} needs a live program; start one with opscope run --break FILTER")
