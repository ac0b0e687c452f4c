"""Finds the process that a received value came from, by matching the two ends of an exchange."""

from typing import NamedTuple

from opscope.analysis import wording
from opscope.analysis.catalog import Catalog
from opscope.recording.reader import Reader, Row
from opscope.recording.vocabulary import DELIBERATE, Cause

_SENT = """
    SELECT s.attempt, s.rank, s.flow, s.targets, f.nan, f.pos_inf, f.neg_inf, b.cause, b.step,
        coalesce(f.masked_by, f.absorbed_by) IS NOT NULL AS was_harmless
    FROM sends s
    LEFT JOIN flows f ON (f.attempt, f.rank, f.id) = (s.attempt, s.rank, s.flow)
    LEFT JOIN flows b ON (b.attempt, b.rank, b.id) = (f.attempt, f.rank, f.birth)
"""
_IN_EXCHANGE = "WHERE s.attempt = ? AND s.channel = ? AND s.number = ?"
_MOST_READ_APART = 8


class Crossing(NamedTuple):
    """`sent` has the `attempt`, `rank` and `flow` to blame. Without that or a `doubt`, the exchange overflowed."""

    sent: Row | None = None
    doubt: str | None = None


def cross(catalog: Catalog, arrival: Row) -> Crossing:
    """`arrival` is a flow of `catalog` whose cause is `received`."""
    me, sources = catalog.part, set(arrival["sources"] or ())
    peers = {part.rank: part for part in catalog.reader.parts if part.attempt == me.attempt and part.member in sources}
    rows = _sent_in(catalog.reader.within(None), [me.attempt, arrival["channel"], arrival["number"]])
    rows = [row for row in rows if row["rank"] in peers and (row["targets"] is None or me.member in row["targets"])]
    kept = [row for row in rows if row["cause"] is not None]

    def blame(row: Row) -> tuple[object, ...]:
        is_passed_on = row["cause"] == Cause.RECEIVED
        return (
            row["cause"] in DELIBERATE,
            row["was_harmless"],
            row["rank"] == me.rank,
            is_passed_on,
            row["step"],
            row["rank"],
        )

    best = min(_could_give(kept, arrival), key=blame, default=None)
    if best is not None and best["cause"] not in DELIBERATE:
        return Crossing(best)
    # Only if every source is accounted for can it be put down to a deliberate value, or to the sum itself.
    counted = {
        part.member
        for part in peers.values()
        if part.facts.get("exchanges", {}).get(arrival["channel"], 0) > arrival["number"] and not part.damage
    }
    unkept = {peers[row["rank"]].member for row in rows} - {peers[row["rank"]].member for row in kept}
    where = f"{wording.op_and_line(catalog, arrival['site'])} at step {arrival['step']}"
    lead = f"it reached rank {me.rank} from another process ({where})"
    if silent := sources - counted | unkept:
        return Crossing(doubt=f"{lead}, and the recording lacks what {wording.ranks(silent)} sent")
    if best is None and not arrival["adds"]:
        return Crossing(doubt=f"{lead}, though no rank was seen to send it")
    return Crossing(best)


def _sent_in(reader: Reader, exchange: list[object]) -> list[Row]:
    """Mostly one rank among many has sent anything, and only its flows need be read."""
    ranks = {row["rank"] for row in reader.query(f"SELECT rank FROM sends s {_IN_EXCHANGE}", exchange)}
    senders = [part for part in reader.parts if part.attempt == exchange[0] and part.rank in ranks]
    readers = [reader] if len(senders) > _MOST_READ_APART else map(reader.within, senders)
    return [row for own in readers for row in own.query(_SENT + _IN_EXCHANGE, exchange)]


def _could_give(sent: list[Row], arrival: Row) -> list[Row]:
    """A NaN comes from a NaN, or failing that from infinities that met. Compiled code may not say which it had."""

    def having(*columns: str) -> list[Row]:
        return [row for row in sent if any(row[column] != 0 for column in columns)]

    if arrival["nan"] == 0:
        return having("pos_inf", "neg_inf")
    return having("nan") or (sent if arrival["adds"] or arrival["nan"] is None else [])
