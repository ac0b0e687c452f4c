"""Works out where an op runs, and gives it its sites: name, stack, module, phase, and the forward op of a gradient."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from opscope.capture.jax import primitives, private
from opscope.capture.jax.op_location import Tracebacks, Where
from opscope.capture.session import Session
from opscope.capture.sites import Attributes, OpType, Place, Site
from opscope.capture.stacks import Stack
from opscope.recording.vocabulary import Kind, Phase

_MOST_FORWARD_RUNS = 1024


@dataclass(eq=False, slots=True)
class Spot:
    """Where the program is. `where` differs from `stack` in a backward pass, which is credited to the forward line."""

    where: Where
    stack: Stack


class ForwardOps:
    """Finds the forward op of a gradient op, which has the same frames. Gradients come in the reverse order."""

    def __init__(self, outer: "ForwardOps | None" = None) -> None:
        self._outer = outer
        self._runs: dict[Hashable, deque[Site]] = {}
        self._latest: dict[Hashable, Site] = {}
        self._previous: tuple[Hashable, bool] | None = None

    def ran(self, where: Where, site: Site) -> None:
        """Of consecutive ops with the same frames, the first that is likely to be singular stands for them all."""
        key = where.frames, where.scopes
        runs = self._runs.setdefault(key, deque(maxlen=_MOST_FORWARD_RUNS))
        if self._previous != (key, False) or not runs:
            runs.append(site)
        elif _interest(site) > _interest(runs[-1]):
            runs[-1] = site
        self._latest[key], self._previous = runs[-1], (key, False)
        if self._outer:
            self._outer._latest[key] = runs[-1]

    def behind(self, where: Where) -> Site | None:
        key = where.frames, where.scopes
        if where.is_transposed:
            if self._previous != (key, True) and (runs := self._runs.get(key)):
                self._latest[key] = runs.pop()
            self._previous = key, True
        return self._latest.get(key) or (self._outer._latest.get(key) if self._outer else None)


class Locator:
    """Except for `here`, callers hold the session's lock."""

    def __init__(self, session: Session) -> None:
        self.tracebacks = Tracebacks(session.stacks)
        self.forward_ops = ForwardOps()
        self._session = session
        self._spots: dict[tuple[Any, ...], Spot | None] = {}
        self._places: dict[tuple[Any, ...], Place] = {}

    @property
    def has_spots(self) -> bool:
        return bool(self._spots)

    def here(self) -> Spot | None:
        """None within a host callback, which must not wait for the lock: whoever holds it may be waiting for it."""
        key = private.traceback_here(), *private.source_context()
        try:
            return self._spots[key]
        except KeyError:
            spot = self._spots[key] = self._new_spot(*key)
            return spot

    def place(
        self,
        spot: Spot,
        where: Where,
        op_type: OpType,
        phase: Phase,
        forward: Site | None = None,
        *,
        is_whole: bool = False,
        scope: str | None = None,
    ) -> Place:
        """An op that `is_whole` gives the result of its library function, and the others are named as its parts."""
        key = spot, where, op_type, phase, forward, is_whole, scope
        if key not in self._places:
            stacks, module = self._session.stacks, ".".join(where.scopes) or None
            shown, name = op_type, op_type.op
            if where.function and forward is None:
                shown = primitives.as_part_of(where.function, op_type)
                name = shown.op if is_whole or shown.op == name else f"{shown.op}/{name}"
            scope = scope or (f"{forward.node}/grad" if forward else module)
            name = f"recomputed/{name}" if where.is_recomputed and not forward else name
            name = f"grad/{name}" if phase == Phase.BACKWARD and not forward else name
            stack = stacks.of(where.frames)
            place = self._places[key] = self._session.sites.place(
                op_type._replace(op=name),
                phase,
                stack,
                scope=scope,
                module=module,
                local_frames=where.callers[-1:] if module and not forward else (),
                run_stack=spot.stack if where.is_transposed else stack,
                forward=forward,
            )
            place.type = shown
        return self._places[key]

    def site(self, place: Place, node: str, slot: int | None, dtype: str | None, attributes: Attributes = ()) -> Site:
        site = place.sites.get((node, slot, dtype))
        if site is None:
            site = self._session.sites.add(place, node, slot, dtype, private.platform(), attributes)
            place.sites[node, slot, dtype] = site
        return site

    def only_site(self, spot: Spot, op_type: OpType, phase: Phase, dtype: str | None, scope: str | None = None) -> Site:
        """That of the next run of a pseudo-op, such as an input or a read-out."""
        place = self.place(spot, spot.where._replace(function=None), op_type, phase, scope=scope)
        node, _ = self._session.sites.next_node(place, self._session.steps.name_epoch)
        return self.site(place, node, None if dtype is None else 0, dtype)

    def _new_spot(self, running: Any, credited: Any, name_stack: Any) -> Spot | None:
        if private.is_in_callback(running):
            return None
        with self._session.lock:
            own = Where().at(self.tracebacks.frames(running))
            where = own._replace(frames=own.callers).at(self.tracebacks.frames(credited)) if credited else own
            return Spot(where.named(name_stack), self._session.stacks.of(own.callers))


def _interest(site: Site) -> int:
    op_type = site.place.type
    return 0 if primitives.moves_only(op_type.kernel) else 1 if op_type.kind == Kind.OTHER else 2
