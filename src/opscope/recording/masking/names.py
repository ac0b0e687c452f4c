"""Whether a value is a credential, going by the name that it is given and by its look."""

import functools
import re
from enum import IntEnum


class Suspicion(IntEnum):
    """How far a name says that its value is a credential."""

    NONE = 0
    WEAK = 1  # `key`: only if the value looks random
    FAIR = 2  # `token`: unless the value could be a count or a word of a vocabulary
    STRONG = 3  # `password`: whatever the value


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_PASSWORDS = _words("password passwd passphrase pwd secret credential creds authorization cookie")
_ISSUERS = _words(
    "api access secret private priv auth oauth bearer refresh security account license client consumer app service "
    "subscription encryption signing ssh sas db database bot hf hub huggingface wandb comet neptune mlflow kaggle "
    "openai anthropic gemini aws azure gcp github gitlab gh slack"
)
# What comes before `token` or `key` when it belongs to a vocabulary, a mapping or a random generator.
_LOOK_ALIKES = _words(
    "pad padding eos bos eot eod sos unk unknown oov sep cls mask blank start end stop special sentinel prefix suffix "
    "placeholder initializer delimiter image audio video class next last first prev new max min num per "
    "cache sort group hash rng prng random primary foreign partition index dict state metric label public "
    "forward backward"
)
# What ends a name that only tells of a credential.
_ABOUT = _words("file path dir env var name url uri type len length size dim header field prompt help arn")
_RUN_TOGETHER = re.compile(rf"({'|'.join(sorted(_ISSUERS))})(key|token|secret|pass)|(\w+)(password|passwd)")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
HINT = re.compile(r"key|token|secret|pass|pw|auth|cred|cookie|sig|pat")  # every suspect name has one, in lower case
LONGEST_NAME = 100

# A switch, a slot that is filled in later, a token of a vocabulary, or the path of a file.
_STAND_IN = re.compile(
    r"(?i:true|false|none|null)|\W*|\$[A-Z_]+|%(\(\w+\))?s|\$?\{[^{}\"']*\}\W*|<[^<>]*>|\[[A-Za-z_]+\d*\]"
    r"|[~.]*/[\w./-]*\.[a-z]{2,4}"
)
_PLAIN = re.compile(r"[-+.\d]{1,9}|\W?[A-Z]?[a-z]{1,7}|.{1,3}|.*\s.*", re.S)
_NAME_LIKE = re.compile(r"(?:(?:[A-Z]?[a-z]{1,20}+|[A-Z]{1,12}+)*+(?:\d{1,4}+[A-Za-z]?)?+(?:[\W_]++|$))++")
_UNBROKEN = re.compile(r"[A-Za-z0-9]{32}")
_SHORTEST_RANDOM, _JUDGED = 12, 200


def suspicion_of(name: str) -> Suspicion:
    """`name` may be in any style: `--hf-token`, `wandb.api_key`, `X-Api-Key` or `dbPassword`."""
    return _suspicion_of(name) if len(name) <= LONGEST_NAME else Suspicion.NONE


@functools.lru_cache(maxsize=2**14)
def _suspicion_of(name: str) -> Suspicion:
    if not HINT.search(name.lower()) or not (words := words_of(name)):
        return Suspicion.NONE
    *earlier, last = map(_suspicion_of_pair, ["", *words], words)
    # As in `HF_TOKEN_READ`, but not `api_key_file`.
    is_qualified = Suspicion.STRONG in earlier and words[-1] not in _ABOUT
    return max(last, Suspicion.FAIR) if is_qualified else last


def words_of(name: str) -> list[str]:
    words: list[str] = []
    for word in map(str.lower, _WORD.findall(name)):
        parts = _RUN_TOGETHER.fullmatch(word)
        words += filter(None, parts.groups()) if parts else [word]
    return words


def _suspicion_of_pair(before: str, word: str) -> Suspicion:
    singular = word if word in ("pass", "creds") else word.removesuffix("s")
    if singular in _PASSWORDS or (before in _ISSUERS and singular in ("key", "token", "pass", "pw", "pat")):
        return Suspicion.STRONG
    if before in _LOOK_ALIKES:
        return Suspicion.NONE
    if word in ("token", "auth", "pass", "pw"):
        return Suspicion.FAIR
    return Suspicion.WEAK if word in ("key", "sig", "signature") else Suspicion.NONE


def heightened(suspicion: Suspicion) -> Suspicion:
    """For a name in a place that is made for credentials, such as a URL's query or a call of `login`."""
    return Suspicion(min(suspicion + 1, Suspicion.STRONG)) if suspicion else suspicion


def is_credential(value: str, suspicion: Suspicion) -> bool:
    value = value.strip()[:_JUDGED]
    if not suspicion or _STAND_IN.fullmatch(value):
        return False
    if suspicion == Suspicion.STRONG:
        return True
    if _PLAIN.fullmatch(value):
        return False
    is_random = len(value) >= _SHORTEST_RANDOM and (_UNBROKEN.search(value) or not _NAME_LIKE.fullmatch(value))
    return suspicion == Suspicion.FAIR or bool(is_random and "/" not in value[:1] and "{" not in value)
