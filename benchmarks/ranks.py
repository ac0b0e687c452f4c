"""Times the reading commands on a job of 256 ranks, made of copies of the parts of a real one.

    python benchmarks/ranks.py [RANKS]

Two gloo processes train under DDP until one's gradient turns NaN. The other's part is then copied to every rank but
the last, which gets the guilty one's, less its own harm: `why` must cross the all-reduce to find it.
"""

import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from opscope.recording.layout import PROCESS, covering_segments
from opscope.recording.segments import TableFiles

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
OPSCOPE = [sys.executable, "-m", "opscope"]


def copy_part(part: Path, copy: Path, rank: int, ranks: int, *, with_harms: bool) -> None:
    shutil.copytree(part, copy, ignore=shutil.ignore_patterns("flows", *([] if with_harms else ["harms"])))
    facts = json.loads((part / PROCESS).read_text()) | {"member": rank, "world_size": ranks}
    facts["rows"]["harms"] *= with_harms
    (copy / PROCESS).write_text(json.dumps(facts))
    segments = covering_segments(os.listdir(part / "flows"))
    rows = [row for segment in segments for row in pq.read_table(part / "flows" / segment.name).to_pylist()]
    flows = TableFiles(copy, "flows")
    widened = [row | {"sources": row["sources"] and list(range(ranks))} for row in rows]
    flows.append(pa.Table.from_pylist(widened, flows.schema), 0)


def timed(*words: object) -> str:
    started, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run([*OPSCOPE, *map(str, words)], capture_output=True, text=True)
    seconds, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    assert done.returncode in (0, 3), done.stderr
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    shown = " ".join(word.name if isinstance(word, Path) else str(word) for word in (words[0], *words[2:]))
    print(f"{seconds:8.1f}{cpu:8.1f}  {shown}", flush=True)
    return done.stdout


def main(ranks: int, folder: Path) -> None:
    real, job, script = folder / "real", folder / "job", folder / "train.py"
    script.write_text(TRAINING)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run([*OPSCOPE, "run", "-o", real, script, folder / "store"], env=environment, capture_output=True)
    assert done.returncode == 3, done.stderr.decode()
    job.mkdir()
    shutil.copy(real / "opscope.json", job)
    for rank in range(ranks):
        is_guilty = rank == ranks - 1
        part = next(real.glob(f"attempt-1.rank-{int(is_guilty)}"))
        copy_part(part, job / f"attempt-0.rank-{rank}", rank, ranks, with_harms=not is_guilty)

    print("  wall s   CPU s  command, start-up included")
    origin = json.loads(timed("why", job, "--json"))["origin"]
    assert (origin["rank"], origin["step"]) == (ranks - 1, 50), origin
    ops = json.loads(timed("ri", job, "--json"))["ops"]
    timed("lt", job, "--rank", 7, "--step", 50)
    timed("lt", job, "-f", "has_inf_or_nan", "--phase", "backward")
    timed("ni", job, origin["name"])
    timed("li", job, origin["name"])
    timed("ps", job, "train.py")
    timed("ls", job)
    timed("sql", job, "SELECT rank, count(*) FROM events WHERE NOT finite GROUP BY rank")
    timed("report", job, "-o", folder / "report.html")
    print(f"{ranks} ranks, {ops:,} ops")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]) if sys.argv[1:] else 256, Path(scratch))
