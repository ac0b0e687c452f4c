"""A script that runs the commands of a build in a scratch folder, and moves the library into place if all succeed.

Its input closes when the process that started it ends, in whatever way. It then ends the build, and leaves nothing.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NoReturn


def build(library: Path, commands: list[list[str]], scratch: Path) -> None:
    for command in commands:
        with subprocess.Popen(
            command, cwd=scratch, env=os.environ | {"TMPDIR": str(scratch)}, stdin=subprocess.DEVNULL, process_group=0
        ) as step:
            try:
                status = step.wait()
            except BaseException:
                with suppress(ProcessLookupError):
                    os.killpg(step.pid, signal.SIGKILL)
                raise
        if status:
            sys.exit(f"{command[0]} ended with status {status}")
    next(scratch.glob("*.so")).replace(library)


def give_up(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit("the build was ended")


def watch_starter() -> None:
    os.read(0, 1)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def main(library: str, commands: list[list[str]]) -> None:
    signal.signal(signal.SIGTERM, give_up)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    threading.Thread(target=watch_starter, daemon=True).start()
    for stale in Path(library).parent.glob(f"{Path(library).stem}.*.building"):  # of a build that was itself killed
        shutil.rmtree(stale, ignore_errors=True)
    scratch = Path(library).with_suffix(f".{os.urandom(4).hex()}.building")
    try:
        scratch.mkdir()
        build(Path(library), commands, scratch)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
