"""Non-finite values that cross between processes, as through an all-reduce or a send.

No process knows what another sent. Each numbers the exchanges on a channel in the order in which it begins them, and
since the framework needs them begun in one order everywhere, a reader can match the two ends by that number.
"""

from collections import Counter, deque
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from opscope.capture.lineage import Arrival, Flow, Lineage
from opscope.capture.sites import Site
from opscope.recording.summary import Summary
from opscope.recording.vocabulary import Cause, Phase
from opscope.recording.writer import Writer

_WRITTEN_AT_ONCE = 3
_MOST_HELD = 256


class Exchange(NamedTuple):
    channel: str
    number: int


class _Send(NamedTuple):
    exchange: Exchange
    flow: Flow
    targets: list[int] | None


class Exchanges:
    """Callers hold the session's lock. Ranks are those of the whole job, as the framework numbers them."""

    def __init__(self, writer: Writer, lineage: Lineage) -> None:
        self.counts: Counter[str] = Counter()
        self._writer, self._lineage = writer, lineage
        self._sends_seen: Counter[Hashable] = Counter()
        self._held: deque[_Send] = deque(maxlen=_MOST_HELD)

    def begin(self, channel: str) -> Exchange:
        """Call this for every exchange, healthy or not. `channel` must be spelled alike in all that take part."""
        self.counts[channel] += 1
        return Exchange(channel, self.counts[channel] - 1)

    def sent(self, exchange: Exchange, flow: Flow, targets: Sequence[int] | None = None) -> None:
        """`flow` leaves for `targets`, by default for all.

        It may do harm only elsewhere, so its history is written now. A healthy program can send a mask in every step,
        though, so of the repeats only the latest are held for `write_held`.
        """
        send = _Send(exchange, flow, None if targets is None else list(targets))
        key = exchange.channel, flow.source.key, bool(flow.summary.nan)
        self._sends_seen[key] += 1
        if self._sends_seen[key] <= _WRITTEN_AT_ONCE:
            self._write(send)
            self._writer.flush()
        else:
            self._writer.add("sends", **exchange._asdict(), flow=None, targets=send.targets)
            self._held.append(send)

    def received(
        self, exchange: Exchange, sources: Sequence[int], seq: int, site: Site, step: int, found: Summary, *, adds: bool
    ) -> Flow:
        """Begin a taint source for elements from some of `sources`. With `adds`, the exchange could overflow."""
        flow = self._lineage.begin(Cause.RECEIVED, seq, site, step, found)
        source = flow.source
        source.arrival = Arrival(*exchange, list(sources), adds)
        source.key = source.key, tuple(sources)
        # An infinity may be a peer's constant, so merely storing it must not stop the job.
        source.is_initial = not found.nan and site.place.phase != Phase.BACKWARD
        return flow

    def write_held(self) -> None:
        """Some process has met harm, or this one is ending."""
        while self._held:
            self._write(self._held.popleft())

    def _write(self, send: _Send) -> None:
        self._lineage.write(send.flow)
        self._writer.add("sends", **send.exchange._asdict(), flow=send.flow.id, targets=send.targets)
