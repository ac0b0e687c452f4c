"""Writes the event of one value that is at hand: its summary, its elements if watched, and news for observers."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from opscope.capture.arrays import values
from opscope.capture.arrays.held_rows import HeldRows
from opscope.capture.arrays.values import Array
from opscope.capture.observers import Seen, tensor_info
from opscope.capture.session import Session
from opscope.capture.sites import Site
from opscope.recording.summary import Summary


class Events:
    def __init__(self, session: Session) -> None:
        self.held_rows = HeldRows(session)
        self.in_loops: dict[int, tuple[int, Summary]] = {}  # as a scene has them, of the latest call
        self._session = session

    def measured(self, site: Site, array: Array | None, summary: Summary) -> tuple[Summary, dict[str, Any]]:
        """The summary, and the columns that the user has asked for beyond it."""
        return values.statistics(array, summary) if array is not None and site.wants_statistics else (summary, {})

    def add(
        self,
        site: Site,
        edges: tuple[int, ...],
        shape: tuple[int, ...] | None,
        array: Array | None,
        summary: Summary,
        seen: list[Seen],
        **columns: Any,
    ) -> int:
        """Returns the event's `seq`. `seen` gathers the outputs of one op, for `tell`."""
        session, held_rows = self._session, self.held_rows
        step, time = session.steps.current, columns.pop("time", None) or session.now()
        if not (site.wants or site.wants_statistics or session.observers):
            return held_rows.add_event(site.id, step, time, None, edges, shape, summary, columns)
        seq = session.writer.reserve(1)

        def write(array: Array | None) -> None:
            measured, statistics = self.measured(site, array, summary)
            row = site.id, step, time, None, edges, shape, measured, columns | statistics
            session.writer.add_reserved_event(seq, *row)
            if site.wants or session.observers:
                self.show(site, seq, step, shape, array, measured, seen)

        held_rows.do_with(write, array)
        return seq

    def add_feeds(self, feeds: Sequence[tuple[int | None, str]]) -> None:
        """The event and the name of each."""
        if feeds:
            self.held_rows.do(self._write_feeds, self._session.steps.current, feeds)

    def show(
        self,
        site: Site,
        seq: int,
        step: int,
        shape: tuple[int, ...] | None,
        array: Array | None,
        summary: Summary,
        seen: list[Seen],
        is_uninitialised: bool = False,
    ) -> None:
        """Keep the value of an event if it is watched, and add it to the news."""
        session = self._session
        if site.wants and is_uninitialised:
            session.writer.add("tensors", seq=seq, step=step, dtype=site.dtype, shape=None, data=None)
        elif site.keeps_value and site.dtype is not None:
            is_plain = array is not None and values.is_number(site.dtype)
            if array is not None and is_plain:
                session.keep(site, seq, array.shape, array.nbytes, functools.partial(values.raw_bytes, array), step)
            elif values.is_number(site.dtype) or any(watch.node == site.node for watch in session.options.watch):
                session.not_kept(site, "has no plain values")
        if session.observers:
            key = session.attempt, session.rank, seq
            info = tensor_info(site, key, step, shape, summary, is_uninitialised=is_uninitialised)
            # A watched array is copied now, as the framework may reuse its memory before the observers are called.
            given = values.for_user(array) if site.keeps_value else array
            seen.append(Seen(info, site.dtype is not None, site.wants, functools.partial(values.for_user, given)))

    def unseen(
        self, site: Site, seq: int, step: int, shape: tuple[int, ...] | None, summary: Summary, finite: bool | None
    ) -> Seen:
        """The news of a value that stayed inside compiled code."""
        info = tensor_info(site, (self._session.attempt, self._session.rank, seq), step, shape, summary)
        return Seen(dataclasses.replace(info, finite=finite), site.dtype is not None, frozenset(), lambda: None)

    def tell(self, seen: list[Seen]) -> None:
        if self._session.observers:
            self.held_rows.do(self.tell_now, seen)

    def tell_now(self, seen: list[Seen]) -> None:
        for observer in self._session.observers if seen else ():
            self._session.tell(functools.partial(observer.op_ran, seen))

    def _write_feeds(self, step: int, feeds: Sequence[tuple[int | None, str]]) -> None:
        for seq, name in feeds:
            self._session.writer.add("feeds", step=step, seq=seq, name=name)
