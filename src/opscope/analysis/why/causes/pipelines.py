"""Follows an element of a batch back through `tf.data`, whose stages are recorded but whose elements are not."""

from opscope.analysis.why.causes.leads import Clues, Finding, Fit, Lead, sentence, span
from opscope.analysis.why.upstream import Tensor

_MOST_STAGES = 64


def in_pipeline(lead: Lead) -> Clues:
    own, stages = lead.tensor, list[Tensor]()
    while len(stages) < _MOST_STAGES and own.inputs and own.inputs[0].site["dtype"] in ("variant", "resource", None):
        stages.append(own := own.inputs[0])
    if not stages or "tensorslice" not in own.primitive:
        return []
    maps = [stage for stage in stages if "map" in stage.primitive]
    slot = lead.tensor.site["slot"] or 0
    given = (
        own.inputs[slot : slot + 1] if not maps else [each for each in own.inputs if each.dtype == lead.tensor.dtype]
    )
    if len(given) == 1 and lead.fit(given[0]) is Fit.YES:
        return [
            Finding(
                own, sentence(f"the data set is made here, of an array that is {span(given[0].bounds)}."), is_data=True
            )
        ]
    if given and maps and not any(map(lead.fit, given)):
        which = "this map" if len(maps) == 1 else "this map or an earlier one"
        text = f"{lead.what} is in none of the data set's arrays, so the function of {which} makes it."
        return [Finding(maps[0], sentence(text))]
    return []
