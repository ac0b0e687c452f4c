"""Time finding the first NaN of a tfdbg2 dump, with TensorFlow's reader and with `opscope why`, as whole processes."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Trains a small network on random batches. Late in the run, one batch has a negative weight, whose log is NaN.
WRITE = """
import sys
import tensorflow as tf

root, steps = sys.argv[1], int(sys.argv[2])
tf.random.set_seed(0)
tf.debugging.experimental.enable_dump_debug_info(root, "FULL_HEALTH", circular_buffer_size=-1)
weights = [tf.Variable(tf.random.normal([64, 64], stddev=0.1)) for _ in range(4)]


@tf.function
def train(x, importance):
    with tf.GradientTape() as tape:
        h = x
        for weight in weights:
            h = tf.tanh(h @ weight)
        loss = tf.reduce_mean(tf.square(h - x)) * tf.math.log(importance + 1.0)
    for weight, gradient in zip(weights, tape.gradient(loss, weights)):
        weight.assign_sub(0.01 * gradient)
    return loss


for step in range(steps):
    train(tf.random.normal([32, 64]), tf.constant(-2.0 if step == steps * 3 // 4 else 1.0))
tf.debugging.experimental.disable_dump_debug_info()
"""
# A limit of one alert is the monitor's fastest setting.
READ = """
import sys
from tensorflow.python.debug.lib import debug_events_monitors, debug_events_reader

with debug_events_reader.DebugDataReader(sys.argv[1]) as reader:
    monitor = debug_events_monitors.InfNanMonitor(reader, limit=1)
    reader.update()
    print(monitor.alerts()[0].op_type, reader.num_graph_execution_traces())
"""
TRACES_PER_STEP = 48


def timed(*words):
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)
    if done.returncode not in (0, 3):
        raise SystemExit(done.stderr)
    return time.perf_counter() - start, done.stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=int, default=200_000)
    parser.add_argument("--pairs", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        script, root = Path(folder, "train.py"), Path(folder, "dump")
        script.write_text(WRITE)
        timed(script, root, -(-arguments.traces // TRACES_PER_STEP))
        pairs = []
        for _ in range(arguments.pairs):
            theirs, alert = timed("-c", READ, root)
            ours, answer = timed("-m", "opscope", "why", root, "--json")
            op, traces = alert.split()
            if json.loads(answer)["origin"]["op"] != op:
                raise SystemExit(f"the two readers disagree: {op} and {answer}")
            pairs.append((theirs, ours, theirs / ours))
    theirs, ours, ratios = zip(*pairs, strict=True)
    print("| Traces | DebugDataReader and InfNanMonitor | opscope why | Faster by |\n|---|---|---|---|")
    print(
        f"| {int(traces):,} | {statistics.median(theirs):.1f} s | {statistics.median(ours):.2f} s "
        f"| {statistics.median(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f}) |"
    )


if __name__ == "__main__":
    main()
