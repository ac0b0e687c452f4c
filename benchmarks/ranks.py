"""Times the reading commands on a job of 256 ranks, made of copies of the parts of a real one.

    python benchmarks/ranks.py [--ranks N] [--folder DIR]

Two gloo processes train under DDP until one's gradient turns NaN. The other's part is then copied to every rank but
the last, which gets the guilty one's, less its own harm: `why` must cross the all-reduce to find it.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

from commands import COST_HEADINGS, FAULT_FOUND, OPSCOPE, answer, build_and_report, measure

MOST_SECONDS = 10

TRAINING = """
import sys, torch, torch.distributed as dist, torch.multiprocessing as mp

def train(rank):
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=2)
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.TransformerEncoder(layer, 2))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(100):
        error = model(torch.randn(4, 8, 32)).square().mean() * ((rank, step) != (1, 50))
        error.sqrt().backward()
        optimizer.step()
        optimizer.zero_grad()

mp.start_processes(train, nprocs=2, start_method="fork")
"""


def copy_part(part: Path, copy: Path, rank: int, ranks: int, *, with_harms: bool) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from opscope.recording.layout import PROCESS, covering_segments
    from opscope.recording.segments import TableFiles

    shutil.copytree(part, copy, ignore=shutil.ignore_patterns("flows", *([] if with_harms else ["harms"])))
    facts = json.loads((part / PROCESS).read_text()) | {"member": rank, "world_size": ranks}
    facts["rows"]["harms"] *= with_harms
    (copy / PROCESS).write_text(json.dumps(facts))
    segments = covering_segments(os.listdir(part / "flows"))
    rows = [row for segment in segments for row in pq.read_table(part / "flows" / segment.name).to_pylist()]
    flows = TableFiles(copy, "flows")
    widened = [row | {"sources": row["sources"] and list(range(ranks))} for row in rows]
    flows.append(pa.Table.from_pylist(widened, flows.schema), 0)


def build(folder: Path, ranks: int) -> None:
    real, job, script = folder / "real", folder / "job", folder / "train.py"
    job.mkdir(parents=True)
    script.write_text(TRAINING)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run([*OPSCOPE, "run", "-o", real, script, folder / "store"], env=environment, capture_output=True)
    assert done.returncode == FAULT_FOUND, done.stderr.decode()
    shutil.copy(real / "opscope.json", job)
    for rank in range(ranks):
        is_guilty = rank == ranks - 1
        part = next(real.glob(f"attempt-1.rank-{int(is_guilty)}"))
        copy_part(part, job / f"attempt-0.rank-{rank}", rank, ranks, with_harms=not is_guilty)


def report(folder: Path) -> bool:
    job = folder / "job"
    info, origin = answer("ri", job), answer("why", job)["origin"]
    assert (origin["rank"], origin["step"]) == (len(info["ranks"]) - 1, 50), origin
    print(f"{len(info['ranks'])} ranks, {info['ops']:,} ops\n\n{'':44}{COST_HEADINGS}")
    commands = [
        ["why"],
        ["lt", "--rank", "1", "--step", "50"],
        ["lt", "-f", "has_inf_or_nan", "--phase", "backward"],
        ["ni", origin["name"]],
        ["li", origin["name"]],
        ["ps", "train.py"],
        ["ls"],
        ["sql", "SELECT rank, count(*) FROM events WHERE NOT finite GROUP BY rank"],
        ["report", "-o", str(folder / "report.html")],
    ]
    missed = False
    for name, *options in commands:
        cost = measure(name, job, *options)
        missed |= (misses := name == "why" and cost.wall >= MOST_SECONDS)
        print(f"{' '.join([name, *options]):44.43}{cost}{'  over the target' * misses}", flush=True)
    return missed


if __name__ == "__main__":
    build_and_report(__doc__, build, report, ranks=256)
