"""What the comparison knows of each site: the words that identify it in another run, and the part that it plays."""

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opscope.analysis.catalog import Catalog
from opscope.recording.vocabulary import Kind, Owner, Phase

_DRAWS = re.compile(
    "rand|bernoulli|dropout|multinomial|categorical|gumbel|poisson|threefry|^(truncated_?)?normal$|^uniform$|^exponential$"
)
_DRAWING_FILE = re.compile(r"[/\\](keras[/\\]src|jax[/\\]_src|ops)[/\\].*(random|prng)")
_COLLECTIVE = re.compile("c10d|^received$|^Collective|^Nccl")
_INITIALISERS = {"build", "reset_parameters", "init", "load_state_dict", "load_weights", "from_pretrained"}
_INITIALISER_FILE = re.compile(r"[/\\]nn[/\\]init\.py$|[/\\]initializers")
_THREAD_FILE = re.compile(r"[/\\]threading\.py$")
_UNIT_ROUNDOFF = {"float64": 2**-53, "complex128": 2**-53, "float32": 2**-24, "complex64": 2**-24}
_UNIT_ROUNDOFF |= {"float16": 2**-11, "bfloat16": 2**-8}
_NO_ARITHMETIC = {Kind.VIEW, Kind.MOVE, Kind.CAST, Kind.FILL, Kind.EMPTY}
_ACTIVATIONS = {Kind.MATMUL, Kind.SOFTMAX, Kind.ATTENTION, Kind.NORMALIZE}


class _Stack(NamedTuple):
    texts: tuple[str, ...]
    inner_texts: tuple[str, ...]
    builds: bool
    initialises: bool
    draws: bool
    in_thread: bool


@dataclass(frozen=True)
class SiteFacts:
    """`texts` are the source of the user's calls that lead to it, and `inner_texts` of the innermost ones."""

    id: int
    op: str
    kernel: str
    family: str  # the op, whether or not it works in place or on a list
    slot: int | None  # 0 for each result of an op on lists
    item: int | None  # its place in those lists
    kind: str
    phase: str
    module: str | None
    dtype: str | None
    device: str | None
    attributes: str | None
    forward_op: str | None
    texts: tuple[str, ...]
    inner_texts: tuple[str, ...]
    builds: bool  # it initialises, or runs in any constructor
    initialises: bool  # it runs while a model's weights are drawn or loaded
    draws: bool
    in_thread: bool  # it runs in a thread that the program started
    is_collective: bool
    has_gradient: bool

    @property
    def roundoff(self) -> float:
        """The relative error of one rounding to its dtype, or 0 if that is no float."""
        return _UNIT_ROUNDOFF.get(self.dtype or "", 2**-3 if "float" in (self.dtype or "") else 0.0)

    @property
    def only_moves(self) -> bool:
        return self.kind in _NO_ARITHMETIC

    @property
    def is_part(self) -> bool:
        """Of a function of JAX's, whose name it then has."""
        return self.kernel != self.op and self.kernel.isidentifier()

    @property
    def makes_activation(self) -> bool:
        return self.kind in _ACTIVATIONS

    @property
    def trains(self) -> bool:
        return self.phase in (Phase.BACKWARD, Phase.OPTIMIZER)

    @property
    def writes(self) -> bool:
        return self.op.endswith("_") or self.op.startswith(("Assign", "ResourceApply"))


class Sites(list[SiteFacts]):
    def column(self, of: Callable[[SiteFacts], Any], dtype: type = bool) -> NDArray[Any]:
        return np.array([of(site) for site in self], dtype)

    def labels(self, of: Callable[[SiteFacts], Hashable]) -> NDArray[np.int64]:
        """Small numbers, equal where `of` is."""
        numbers: dict[Hashable, int] = {}
        return self.column(lambda site: numbers.setdefault(of(site), len(numbers)), np.int64)


def read_sites(catalog: Catalog) -> list[SiteFacts]:
    """In order of id."""
    rows = catalog.select("sites", "true ORDER BY id")
    ops, differentiated = {row["id"]: row["op"] for row in rows}, {row["forward_site"] for row in rows}
    stacks, nowhere = _read_stacks(catalog), _Stack((), (), False, False, False, False)
    found = []
    for row in rows:
        stack, op = stacks.get(row["stack"], nowhere), row["op"] or ""
        family, on_lists = op.removeprefix("foreach_").rstrip("_"), op.startswith(("foreach_", "fused_"))
        found.append(
            SiteFacts(
                **{key: row[key] for key in ("id", "kind", "phase", "module", "dtype", "device", "attributes")},
                op=op,
                kernel=row["kernel"] or "",
                family=family,
                slot=0 if on_lists else row["slot"],
                item=row["slot"] if on_lists else None,
                forward_op=ops.get(row["forward_site"]),
                texts=stack.texts,
                inner_texts=stack.inner_texts,
                builds=stack.builds,
                initialises=stack.initialises,
                draws=row["phase"] != Phase.BACKWARD and (stack.draws or bool(_DRAWS.search(family.lower()))),
                in_thread=stack.in_thread,
                is_collective=bool(_COLLECTIVE.search(row["kernel"] or "")),
                has_gradient=row["id"] in differentiated,
            )
        )
    return found


def _read_stacks(catalog: Catalog) -> dict[int, _Stack]:
    files = {row["id"]: row for row in catalog.select("files", columns="id, path, owner")}
    frames = {row["id"]: row for row in catalog.select("frames") if row["file"] in files}
    catalog.load("frames", frames)
    catalog.load("files", (key for key, file in files.items() if file["owner"] in (Owner.USER, Owner.LIBRARY)))
    own = {key for key, frame in frames.items() if files[frame["file"]]["owner"] == Owner.USER}
    initialisers = {key for key, file in files.items() if _INITIALISER_FILE.search(file["path"])}
    generators = {key for key, file in files.items() if _DRAWING_FILE.search(file["path"])}
    setters = {key for key, row in frames.items() if row["function"] in _INITIALISERS or row["file"] in initialisers}
    builders = setters | {key for key, frame in frames.items() if frame["function"] == "__init__"}
    drawers = {key for key, frame in frames.items() if frame["file"] in generators} - own
    starters = {key for key, frame in frames.items() if _THREAD_FILE.search(files[frame["file"]]["path"])} - own

    @cache
    def text(key: int) -> str:
        excerpt = catalog.excerpt(key)
        lines = list(excerpt.lines) or [excerpt.frame.function or ""]
        lines[-1] = lines[-1][: excerpt.end]
        lines[0] = lines[0][excerpt.start :]
        return "".join("".join(lines).split())

    def texts(keys: Sequence[int]) -> tuple[str, ...]:
        return tuple(text(key) for key in keys if key in frames)

    return {
        row["id"]: _Stack(
            texts([*(key for key in row["frames"] if key in own), row["library_frame"]]),
            texts([row["user_frame"], row["library_frame"]]),
            not builders.isdisjoint(row["frames"]),
            not setters.isdisjoint(row["frames"]),
            not drawers.isdisjoint(row["frames"]),
            not starters.isdisjoint(row["frames"][:1]),
        )
        for row in catalog.select("stacks")
    }
