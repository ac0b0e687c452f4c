"""The operands of a replay's forward ops, which it would otherwise have let go by the time of their gradients."""

from collections.abc import Callable, Iterable

from opscope.capture.arrays.values import Array
from opscope.capture.lineage import LARGEST_KEPT_OPERAND
from opscope.capture.rules.invocations import Invocation, Unrepeatable
from opscope.capture.rules.runs import Traits
from opscope.capture.sites import Site
from opscope.recording.vocabulary import Kind, Phase

_MOST_BYTES = 64 * 2**20
_NEVER_SINGULAR = (Kind.ADD, Kind.SUB, Kind.CAST, Kind.SUM, Kind.MATMUL)


class ForwardRuns:
    def __init__(self) -> None:
        self._spellers: dict[Site, Callable[[], Invocation]] = {}
        self._bytes_left = _MOST_BYTES

    def wants(self, site: Site, traits: Traits, iteration: int | None) -> bool:
        """In a loop, the latest run of an op need not be the one that a gradient belongs to."""
        is_plain = traits.copies or traits.type.kind in _NEVER_SINGULAR
        return iteration is None and site.place.phase == Phase.FORWARD and not is_plain

    def add(self, site: Site, operands: Iterable[Array | None], spell: Callable[[], Invocation]) -> None:
        sizes = [array.nbytes for array in operands if array is not None]
        if max(sizes, default=0) <= LARGEST_KEPT_OPERAND and sum(sizes) <= self._bytes_left:
            self._bytes_left -= sum(sizes)
            self._spellers[site] = spell

    def behind(self, gradient: Site) -> Invocation:
        if (forward := gradient.place.forward) is None or forward not in self._spellers:
            raise Unrepeatable("its operands were not kept")
        return self._spellers[forward]()
