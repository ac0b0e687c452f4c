"""Makes text from a user or a recording safe to show."""

import re

# Control characters, lone surrogates, and the marks that reorder or break a line.
_ACTIVE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """One line of text, with whatever would act on a terminal written out as an escape."""
    return _ACTIVE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
