"""The examples of the page on checks."""

import re
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs" / "checks.md").read_text("utf-8")
_KINDS = PAGE.partition("## The kinds")[2]
START = re.search(r"```python\n(.*?)```", _KINDS, re.S)[1]
EXAMPLES = dict(re.findall(r"^### (\w+)\n.*?```diff\n(.*?)```", _KINDS, re.M | re.S))


def example(kind, *, is_right=False):
    left_out = "-" if is_right else "+"
    return START + "".join(line[1:] for line in EXAMPLES[kind].splitlines(keepends=True) if line[0] != left_out)
