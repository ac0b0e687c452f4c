"""Times the reading commands, start-up included, on a recording of 10 million ops.

    python benchmarks/reading.py [--ops N] [--folder DIR]

It records six steps of a Transformer whose last batch is bad, then writes that run again through the real writer with
one step repeated, so that the segments are those of a long run.
"""

import json
import os
import random
import subprocess
import tempfile
from pathlib import Path

from commands import COST_HEADINGS, FAULT_FOUND, OPSCOPE, REPEATS, answer, build_and_report, median_cost

MOST_SECONDS, MOST_MEGABYTES = 2, 500
REPEATED_STEP = 2
EVENTS_PER_FLUSH = 20_000  # what a small model makes between two flushes

PROGRAM = """\
import torch
from torch import nn

torch.manual_seed(0)
layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
model = nn.Sequential(nn.TransformerEncoder(layer, 6), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters())
sizes = torch.rand(6, 8, 16, 1) + 0.1
sizes[5, 3, 2] = 0
for step in range(6):
    target = torch.log(sizes[step])
    loss = nn.functional.mse_loss(model(torch.randn(8, 16, 32)), target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""

# The first four have the targets above.
COMMANDS = [
    ["why"],
    ["lt", "-f", "has_inf_or_nan"],
    ["ni", "train@11/log", "-a", "-d", "-t"],
    ["ps", "train.py"],
    ["ni", "1/addmm", "-a", "-d", "-t", "--step", "3"],
    ["lt"],
    ["lt", "-n", "AdamW", "-s", "dump_size", "-r"],
    ["li", "train@12/mse_loss", "-r"],
    ["lo", "1/addmm", "-r", "--step", "3"],
    ["ls"],
    ["lp", "-s", "op_time", "-r"],
]


def build(folder, ops):
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "train.py").write_text(PROGRAM)
        done = subprocess.run([*OPSCOPE, "run", "-o", "short", "train.py"], cwd=scratch, capture_output=True, text=True)
        assert done.returncode == FAULT_FOUND, done.stderr
        lengthen(Path(scratch, "short"), folder, ops)


def lengthen(short, folder, ops):
    from numpy import float32

    import opscope
    from opscope.recording.layout import PROCESS, claim_part
    from opscope.recording.schema import TABLES
    from opscope.recording.summary import Summary
    from opscope.recording.writer import Writer

    recording = opscope.open(short)
    tables = {name: recording.table(name).drop_columns(["attempt", "rank"]).to_pylist() for name in TABLES}
    events = tables.pop("events")
    repeated = [event for event in events if event["step"] == REPEATED_STEP]
    first, length = repeated[0]["seq"], len(repeated)
    period = events[first + length]["time"] - repeated[0]["time"]
    ops_per_step = sum(event["duration"] is not None for event in repeated)
    facts = json.loads(next(short.glob(f"*/{PROCESS}")).read_text())
    copies = max(-(-(ops - facts["ops"]) // ops_per_step), 0)
    facts |= {"ops": facts["ops"] + copies * ops_per_step, "steps": facts["steps"] + copies}
    writer = Writer(claim_part(folder, 0, joins=False), 2 * 10**9, lambda: facts, lambda: (set(), set()), print)
    writer.start()

    def moved(seq, copy):
        """What was made before the previous step is a constant, and stays where it is."""
        return seq + copy * length if seq >= first - length else seq

    def write(rows, copy):
        for row in rows:
            # Real numbers differ from step to step, and compress accordingly.
            noise = 1 + random.random() / 8
            low, high = (value and float32(value * noise) for value in (row["min"], row["max"]))
            seq = writer.add_event(
                row["site"],
                row["step"] + copy,
                row["time"] + copy * period + int(noise * 4000),
                row["duration"] and int(row["duration"] * noise),
                tuple(moved(seq, copy) for seq in row["inputs"]),
                row["shape"],
                Summary(row["nan"], row["pos_inf"], row["neg_inf"], low, high),
                row["attributes"] and {"attributes": json.loads(row["attributes"]).items()},
            )
            if seq % EVENTS_PER_FLUSH == 0:
                writer.flush()

    with writer.lock:
        for name, rows in tables.items():
            for row in rows:
                if row.get("step", 0) > REPEATED_STEP:
                    row["step"] += copies
                if (row.get("seq") or 0) >= first + length:
                    row["seq"] += copies * length
                if "attributes" in row:
                    row["attributes"] = json.loads(row["attributes"]).items()
                writer.add(name, **row)
        write(events[: first + length], 0)
        for copy in range(1, copies + 1):
            write(repeated, copy)
        write(events[first + length :], copies)
        writer.close()


def report(folder):
    info = answer("ri", folder)
    files = list(folder.rglob("*.parquet"))
    size = sum(file.stat().st_size for file in files) / 1e6
    print(f"{info['ops']:,} ops in {info['steps']:,} steps; {size:.0f} MB in {len(files)} segments")
    print(f"{os.cpu_count()} cores; the median of {REPEATS} runs\n\n{'':40}{COST_HEADINGS}")
    missed = False
    for at, (name, *options) in enumerate(COMMANDS):
        cost = median_cost(name, folder, *options)
        missed |= (misses := at < 4 and (cost.wall >= MOST_SECONDS or cost.megabytes >= MOST_MEGABYTES))
        print(f"{' '.join([name, *options]):40}{cost}{'  over the target' * misses}")
    return missed


if __name__ == "__main__":
    build_and_report(__doc__, build, report, ops=10_000_000)
