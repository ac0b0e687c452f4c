"""How explanations write numbers, elements and places."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from opscope.analysis.catalog import Catalog
from opscope.recording.phrases import place
from opscope.recording.reader import Row
from opscope.recording.vocabulary import Kind

BLANK = "…"
_shows_values = ContextVar("shows_values", default=True)

# Remedies are written in PyTorch's words. These are the same in TensorFlow's, and in JAX's.
_IDIOMS = {
    "count.clamp_min(1)": ("tf.maximum(count, 1)", "jnp.maximum(count, 1)"),
    "clamp_min(eps)": ("tf.maximum(x, eps)", "jnp.maximum(x, eps)"),
    "masked_fill or where": ("tf.where", "jnp.where"),
    "finfo(dtype).min": ("dtype.min", "jnp.finfo(dtype).min"),
    "use autocast": ("use mixed precision", "cast them for the forward pass"),
    "correction=0": ("no correction", "ddof=0"),
    ", or pass zero_infinity=True": ("", ""),
}


def in_words_of(framework: str | None, remedy: str | None) -> str | None:
    if remedy is not None and framework in ("tensorflow", "jax"):
        for phrase, others in _IDIOMS.items():
            remedy = remedy.replace(phrase, others[framework == "jax"])
    return remedy


@contextmanager
def values_blanked() -> Iterator[None]:
    """Sentences that are worded within it hold no values, so they must not be cached."""
    token = _shows_values.set(False)
    try:
        yield
    finally:
        _shows_values.reset(token)


def number(value: float, spec: str | None = None) -> str:
    """The way into a sentence for any number that a tensor may have held. Counts and limits are written plainly."""
    if math.isnan(value):
        return "NaN"
    if math.isfinite(value) and not _shows_values.get():
        return BLANK
    if spec is not None:
        return format(value, spec)
    text = f"{value:.8g}" if 0 < abs(abs(value) - 1) < 1e-4 else f"{value:.5g}"
    return f"{text}.0" if text.lstrip("-").isdigit() and abs(value) < 10 else text


def percent(error: float) -> str:
    return number(error, ".2g") if error < 0.001 else f"{number(100 * error, '.3g')}%"


def attribute(name: str, value: object) -> str:
    """Any number that an op was given may have been read out of a tensor."""
    if isinstance(value, float):
        is_single = math.isfinite(value) and abs(value) < 1e38 and float(np.float32(value)) == value
        text = str(np.float32(value) if is_single else value)  # 1e-05, and not 9.999999747378752e-06
    else:
        text = "not given" if value is None else value if isinstance(value, str) else json.dumps(value)
    is_shown = _shows_values.get() or name in ("op", "dtype", "device", "shape") or not any(map(str.isdigit, text))
    return text if is_shown else BLANK


def element(name: str, index: Sequence[int]) -> str:
    return f"{name}[{', '.join(map(str, index))}]" if index else name


def ranks(numbers: Iterable[int], noun: str = "rank") -> str:
    """Such as `rank 2`, or `ranks 0, 1, 3-255`."""
    ordered = sorted(set(numbers))
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ordered), lambda at: at[1] - at[0])]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"{noun}{'s' * (len(ordered) != 1)} {', '.join(spans)}"


def non_finite_word(counts: Row) -> str:
    if counts["nan"] is None:
        return "NaN or Inf"
    return "NaN" if counts["nan"] else "-Inf" if counts["neg_inf"] and not counts["pos_inf"] else "Inf"


def op_and_line(catalog: Catalog, site: int) -> str:
    """Such as `clamp, train.py:81`. A gradient op goes by its forward op."""
    row = catalog.row("sites", site)
    op = "the input" if row["kind"] == Kind.INPUT and row["op"] != "input" else row["op"]
    if row["forward_site"] is not None:
        op = f"the gradient of {catalog.row('sites', row['forward_site'])['op']}"
    return f"{op}, {line_of(catalog, site)}"


def line_of(catalog: Catalog, site: int) -> str:
    frames = catalog.inner_frames(site)
    frame = catalog.frame(frames[-1]) if frames else None
    return place(frame.file, frame.line) if frame else place(None, None)
