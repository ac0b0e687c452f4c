"""For `opscope doctor`, in a process of its own: builds PyTorch's native tap, and says which tap is in use."""

import os

from opscope.capture.torch.native import cache
from opscope.capture.torch.taps import load_extension


def main() -> int:
    os.environ[cache.RETRY] = "1"
    if extension := load_extension(_say):
        _say(f"using the native tap for PyTorch, at {extension.__file__}")
    elif cache.is_declined():
        _say(f"using the Python tap for PyTorch, as {cache.CHOICE} asks.")
    return 0 if extension else 1


def _say(text: str) -> None:
    print(text[0].upper() + text[1:], flush=True)
