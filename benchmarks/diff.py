"""Times `opscope diff`, start-up included, on runs of a million ops each.

    python benchmarks/diff.py [--ops N] [--folder DIR]

It records six steps of a Transformer three times: as it is, and refactored with an epsilon that changes at the start
or near the end. Each run is then lengthened by repeating one step, with other values each time.
"""

import json
import shutil
import subprocess

from commands import COST_HEADINGS, OPSCOPE, REPEATS, answer, build_and_report, median_cost
from reading import EVENTS_PER_FLUSH, REPEATED_STEP

MOST_SECONDS = 10

PROGRAM = """\
import sys

import torch
from torch import nn

torch.manual_seed(0)
layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
model = nn.Sequential(nn.TransformerEncoder(layer, 6), nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(6):
    if str(step) in sys.argv[1:]:
        model[0].layers[3].norm1.eps = 0.1
    batch = torch.randn(4, 8, 16)
    loss = nn.functional.mse_loss(model(batch), torch.rand(4, 8, 1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
REFACTORED = "# Moved down.\n" + PROGRAM.replace("model(batch)", "model(batch.clone()).flatten(1)[..., None]")
REFACTORED += "    print([parameter.grad.norm().item() for parameter in model[1].parameters()])\n"

RUNS = {"original": (PROGRAM, []), "late": (REFACTORED, ["4"]), "early": (REFACTORED, ["0"])}
COMPARISONS = [(name, options) for options in ([], ["--rtol", "1e-3"]) for name in ("late", "early")]


def build(folder, ops):
    folder.mkdir(parents=True)
    for name, (program, arguments) in RUNS.items():
        (folder / f"{name}.py").write_text(program)
        command = [*OPSCOPE, "run", "--detail", "stats", "-o", name, f"{name}.py", *arguments]
        subprocess.run(command, cwd=folder, capture_output=True, check=True)
    copies = lengthen(folder / "original", ops)
    for name in ("late", "early"):
        lengthen(folder / name, ops, copies)


def lengthen(folder, least_ops, copies=None):
    """Returns the number of copies of the step."""
    import opscope
    from opscope.recording.layout import PROCESS
    from opscope.recording.segments import TableFiles

    recording, (part,) = opscope.open(folder), folder.glob("attempt-*")
    repeated = f"SELECT min(seq), count(*), count(duration) FROM events WHERE step = {REPEATED_STEP}"
    first, length, ops = recording.sql(repeated).to_pylist()[0].values()
    copies = copies or least_ops // ops
    scaled = ", ".join(f"{name} * scale AS {name}" for name in ("min", "max", "mean", "norm"))
    # What was made before the previous step is a constant, and stays where it is.
    events = recording.sql(f"""
        SELECT * EXCLUDE (attempt, rank, copy, scale) REPLACE (
            seq + copy * {length} AS seq, step + copy AS step, {scaled}, [x * scale FOR x IN sketch] AS sketch,
            [CASE WHEN i >= {first - length} THEN i + copy * {length} ELSE i END FOR i IN inputs] AS inputs,
            (hash(fingerprint, copy) >> 32)::BIGINT + 0 * fingerprint AS fingerprint)
        FROM events, (SELECT range AS copy, 1 + sin(range) / 8 AS scale FROM range({copies + 1}))
        WHERE step = {REPEATED_STEP} OR copy = CASE WHEN step < {REPEATED_STEP} THEN 0 ELSE {copies} END ORDER BY seq
    """)
    shutil.rmtree(part / "events")
    files = TableFiles(part, "events")
    for start in range(0, len(events), EVENTS_PER_FLUSH):
        files.append(events.slice(start, EVENTS_PER_FLUSH).cast(files.schema), start)
    facts = json.loads((part / PROCESS).read_text())
    facts |= {"ops": facts["ops"] + copies * ops, "steps": facts["steps"] + copies}
    facts["rows"]["events"] = len(events)
    (part / PROCESS).write_text(json.dumps(facts))
    return copies


def report(folder):
    for name in RUNS:
        info = answer("ri", folder / name)
        print(f"{name}: {info['ops']:,} ops in {info['steps']:,} steps")
    print(f"the median of {REPEATS} runs\n\n{'':24}{COST_HEADINGS}")
    missed = False
    for name, options in COMPARISONS:
        cost = median_cost("diff", folder / "original", folder / name, *options)
        missed |= (misses := cost.wall >= MOST_SECONDS)
        print(f"{' '.join([name, *options]):24}{cost}{'  over the target' * misses}")
    return missed


if __name__ == "__main__":
    build_and_report(__doc__, build, report, ops=1_000_000)
