"""Finds credentials in free text: a message, an argument, a comment, or the inside of a string.

Every repeat in a pattern is bounded or cannot be entered twice, so that the time is linear in the text.
"""

import re
from collections.abc import Iterator

from opscope.recording.masking.names import HINT, LONGEST_NAME, Suspicion, heightened, is_credential, suspicion_of

Span = tuple[int, int]

# The prefixes that issuers put on their tokens so that they can be recognised.
_SHAPES = (
    r"(?:hf|api_org)_[A-Za-z0-9]{30,}",  # Hugging Face
    r"sk-(?:(?:proj|ant|svcacct|admin|or)-[\w-]{20,}|[A-Za-z0-9]{20,})",  # OpenAI, Anthropic
    r"(?:wandb_v1_|github_pat_|gh[pousr]_)\w{20,}",
    r"(?:gsk_|r8_|npm_|xai-|pplx-|dop_v1_)[A-Za-z0-9]{30,}|dapi[0-9a-f]{32}|nvapi-[\w-]{30,}",
    r"(?:AKIA|ASIA|ABIA|ACCA)[A-Z0-9]{16}",  # AWS
    r"AIza[\w-]{30,}|ya29\.[\w-]{20,}|GOCSPX-[\w-]{20,}",  # Google
    r"gl(?:pat|dt|rt|ptt|cbt)-[\w-]{20,}|pypi-Ag[\w-]{40,}|dckr_pat_[\w-]{20,}",
    r"(?:xox[abeoprs]|xapp)-[A-Za-z0-9-]{10,}",  # Slack
    r"[rs]k_(?:live|test)_[A-Za-z0-9]{16,}|SG\.[\w-]{22}\.[\w-]{43}",  # Stripe, SendGrid
    r"eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*",  # a JSON web token
)
_SHAPED = re.compile(rf"(?:(?<![\w-])|(?<=\\[nt]))(?:{'|'.join(_SHAPES)})", re.A)
_IN_URL = re.compile(
    r"""://(?:
        (?!git@)([^\s/"'?]{1,1000})@
      | ([^\s/:"']{0,100}+:(?!\d*[/?])[^\s@"']{1,200}+)@  # a password with a slash, as those of AWS have
      | (?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks|api\.telegram\.org)/([\w/:-]{16,})
    )""",
    re.X,
)
_SLOTS = re.compile(r"(?:[\w.-]*:(?=[{$%<]))?(?:\$?\{[^{}]*\}|\$[A-Z_]+|%s|<\w+>|[:*])+")
_PRIVATE_KEY = re.compile(r"BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY[A-Z ]{0,7}-++((?:(?!----).){0,20000}+)(-+ ?END)?", re.S)
_BASE64 = re.compile(r"\\+[nr]|([A-Za-z0-9+/=]+)")
_SHORTEST_KEY_LINE = 40

SCHEME = r"(?i:bearer|basic|token)[ ]+"
_BEARER = re.compile(r"\b[Bb]earer +(?![a-z]{1,19}\b(?![-_]))([\w.~+/=-]{4,})")
_NAMED = re.compile(
    rf"""(?<![\w.-])(?P<name>(?i:(?:api|access|secret|private|auth|hf|wandb)[ ])?[\w.-]{{2,{LONGEST_NAME}}}+)
    (?=(?P<joint>(?:\\?["'])?\]?[ \t]{{0,40}}+(?::?=|:)(?![=:])[ \t]{{0,40}}+|[ ]is:?[ ]|[ ]{{1,4}}+))""",
    re.X,
)
_VALUE = re.compile(
    rf"""[bfr]?(?P<quote>\\?["'])(?:{SCHEME})?(?P<quoted>(?:(?!(?P=quote))(?:\\.|.))*+)
    | (?:{SCHEME})?(?P<bare>(?:\$?\{{[\w.:]*\}}|[^\s"'`,;&(){{}}\[\]\\])++)(?P<code>[(\[])?""",
    re.X,
)
_JUDGED = 200
_LINE_END = re.compile(r"""[ \t]{0,40}(?:$|["',;}#]|\\n)""", re.M)
_CODE = re.compile(r"(?:str|bytes|bool|int):?|(?:self|args|cfg|config|os)\.[\w.]+")
_LETTERS = re.compile(r"[A-Za-z][a-z]*(?:[-_/.][a-z]+)*\W*")


def spans_in_text(text: str) -> Iterator[Span]:
    yield from unmistakable_spans(text)
    yield from named_spans(text, 0, len(text))


def unmistakable_spans(text: str) -> Iterator[Span]:
    """What is a credential wherever it stands."""
    yield from (match.span() for match in _SHAPED.finditer(text))
    yield from (match.span(1) for match in _BEARER.finditer(text))
    for match in _IN_URL.finditer(text):
        if not _SLOTS.fullmatch(match[match.lastindex or 0]):
            yield match.span(match.lastindex or 0)
    for key in _PRIVATE_KEY.finditer(text):
        # With no end in sight, it may be only a header that the program looks for, and code follows.
        shortest = 1 if key[2] else _SHORTEST_KEY_LINE
        yield from (run.span(1) for run in _BASE64.finditer(text, *key.span(1)) if len(run[1] or "") >= shortest)


def named_spans(text: str, start: int, end: int) -> Iterator[Span]:
    """The values in `name=value`, `"name": "value"`, `--name value` and "the name is value"."""
    if not HINT.search(text[start:end].lower()):
        return
    covered = start
    for named in _NAMED.finditer(text, start, end):
        if named.start() < covered or not (suspicion := suspicion_of(named["name"])):
            continue
        if text[named.start() - 1 : named.start()] in ("?", "&"):
            suspicion = heightened(suspicion)
        at = named.end("joint")
        value = _VALUE.match(text, at, min(at + _JUDGED, end))
        if value and _is_named_credential(named, value, suspicion, end):
            value = _VALUE.match(text, at, end) or value
            at, covered = value.span("quoted" if value["quote"] else "bare")
            yield at, covered


def _is_named_credential(named: re.Match[str], value: re.Match[str], suspicion: Suspicion, end: int) -> bool:
    joint, bare = named["joint"].strip(), value["bare"]
    is_prose = joint in ("", "is", "is:") and not named["name"].startswith("-")
    if bare is None:
        return is_credential(value["quoted"], min(suspicion, Suspicion.FAIR) if is_prose else suspicion)
    if value["code"] or _CODE.fullmatch(bare) or bare.startswith("--") or bare == named["name"]:
        return False
    if is_prose:  # any word can follow "the password" or "a token"
        is_told = bool(joint) or suspicion == Suspicion.STRONG
        return not _LETTERS.fullmatch(bare) and is_credential(bare, min(suspicion, Suspicion(1 + is_told)))
    if joint == ":" and _LETTERS.fullmatch(bare):  # it may begin a sentence, as in a docstring
        is_whole = _LINE_END.match(value.string, value.end(), end)
        suspicion = suspicion if is_whole and suspicion == Suspicion.STRONG else Suspicion.WEAK
    return is_credential(bare, suspicion)
