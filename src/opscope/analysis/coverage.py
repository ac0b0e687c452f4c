"""What a recording lacks, and whether that could hide harm."""

from typing import NamedTuple

from opscope.recording.parts import Part
from opscope.recording.reader import Reader


class Gap(NamedTuple):
    text: str
    hides_harm: bool


def is_finished(part: Part) -> bool:
    """Another tool's file does not say, so only damage counts against it."""
    return part.is_foreign or part.facts.get("ending") is not None


def gaps(reader: Reader) -> list[Gap]:
    if not reader.parts:
        return [Gap("the recording is incomplete: no process has written to it", True)]
    found = []
    for part in reader.parts:
        own = [Gap(text, True) for text in part.damage]
        if not is_finished(part):
            own.append(Gap("the run is incomplete: it was killed, or is still going", True))
        own += [Gap(gap["text"], gap["hides_harm"]) for gap in part.facts.get("gaps", ())]
        place = f"attempt {part.attempt}" if part.is_foreign else f"rank {part.rank}"
        prefix = f"{place}: " if len(reader.parts) > 1 else ""
        found += [gap._replace(text=prefix + gap.text) for gap in own]
    return found
