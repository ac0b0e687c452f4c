"""Spoils copies of sound inputs, and runs every reading command on each, in this process and under a cap on memory.

    python -m spoilt.trial FOLDER FIRST_SEED END_SEED

It prints a JSON line for each thing that went wrong. From tests/, with more seeds than the test takes, it is a fuzzer.
"""

import faulthandler
import gc
import json
import resource
import shutil
import sys
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path
from random import Random

import opscope
from opscope.formats import protos
from opscope.recording.printable import printable
from opscope.views.command_table import BY_NAME, COMMANDS, Request
from opscope.views.commands import Commands
from opscope.views.page import text_of
from spoilt import spoilers

MEMORY_CAP = 4 * 2**30  # of which pyarrow reserves one
_HANG_SECONDS = 300
RECORDINGS = ["torch", "tensorflow", "jax", "torch_ranks", "torch_guard"]
FOREIGN = ["tfdbg2", "tfdbg1", "saved_model"]
_LINES = """
    why | ri | lt | lt -f has_inf_or_nan -s dump_size | pt NAME -s | pf | ev `NAME`.sum() | ni NAME -a -d -t
    | li NAME -r -c | lo NAME -r -c | ps train.py | ls | lp | sql FROM(events) | locate NAME | diff SOUND
    | diff SOUND --rtol 0.1 -o PAGE | diff SELF | report -o PAGE | export --to tfdbg2 -o DUMP | repro -o DUMP
"""
LINES = [line.strip() for line in _LINES.split("|")]
_SLOW = [line for line in LINES if "PAGE" in line or "SELF" in line]  # they take turns
assert {line.split()[0] for line in LINES} == {c.name for c in COMMANDS if c.reads and not c.prompt_only}


def cap_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))


def sound_inputs(folder):
    """The stored recordings, and other tools' files made with no framework."""
    inputs = {name: spoilers.STORED / name for name in RECORDINGS} | {name: folder / name for name in FOREIGN}
    opscope.open(inputs["tensorflow"]).export(inputs["tfdbg2"])
    tensor = {"dtype": 1, "tensor_shape": {"dim": [{"size": 2}]}, "float_val": [0, 1]}
    nodes = [{"name": "a", "op": "Const", "attr": {"value": {"tensor": tensor}, "dtype": {"type": 1}}}]
    nodes.append({"name": "b", "op": "Log", "input": ["a"], "attr": {"_output_shapes": {"list": {"shape": [{}]}}}})
    function = {"signature": {"name": "f", "input_arg": [{"name": "x", "type": 1}]}, "node_def": nodes}
    graph = protos.GraphDef(node=nodes, library={"function": [function]})
    (device := inputs["tfdbg1"] / "_tfdbg_device_,job_localhost,replica_0,task_0,device_CPU_0").mkdir(parents=True)
    events = {"_tfdbg_graph_hash1_1": {"graph_def": graph.SerializeToString()}}
    events["../_tfdbg_core_metadata_session_1"] = {"log_message": {"message": '{"output_names": ["b:0"]}'}}
    for name, values in {"a_0_DebugIdentity_2": [0, 1], "b_0_DebugIdentity_3": [float("-inf"), 0]}.items():
        events[name] = {"summary": {"value": [{"tensor": tensor | {"float_val": values}}]}}
    for name, event in events.items():
        (device / name).write_bytes(protos.Event(**event).SerializeToString())
    opscope.DebugInfo({"b": [("/example/train.py", 3, "main", "b = log(a)")]}).save(inputs["saved_model"])
    model = protos.SavedModel(meta_graphs=[{"graph_def": graph}])
    (inputs["saved_model"] / "saved_model.pb").write_bytes(model.SerializeToString())
    return inputs


def problems(spoilt, sound, name, scratch, lines=LINES):
    """Whatever is neither an answer nor an OpscopeError. None of the sound inputs is healthy."""
    try:
        commands = Commands(opscope.open(spoilt), 120)
    except opscope.OpscopeError:
        return
    except Exception:
        yield "open", traceback.format_exc()
        return
    page, dump = scratch / "page.html", scratch / "dump"
    for line in lines:
        page.unlink(missing_ok=True)
        shutil.rmtree(dump, ignore_errors=True)
        fill = {"NAME": name, "`NAME`.sum()": f"`{name}`.sum()", "SOUND": sound, "SELF": spoilt}
        word, *rest = (str((fill | {"PAGE": page, "DUMP": dump}).get(word, word)) for word in line.split())
        request = Request(BY_NAME[word], BY_NAME[word].parse(rest))
        try:
            with suppress(opscope.OpscopeError):
                answer = commands.run(request)
                text = [each.plain for each in text_of(answer, request)]
                as_json = text_of(answer, request._replace(options={"json": True}))
                json.loads("\n".join(each.plain for each in as_json))
                assert [each for each in text if printable(each) != each] == [], "it would act on a terminal"
                assert not page.exists() or "<img src=x" not in page.read_text("utf-8"), "it would act in a page"
                assert word != "why" or answer.result.verdict != "healthy", "harm was hidden"
        except Exception:
            yield line, traceback.format_exc()


def subject(sound):
    recording = opscope.open(sound)
    origin = recording.why().origin
    return origin.name if origin else recording.names()[-1]


def spoil(random, folder, is_foreign):
    """Several things at once, as most go unnoticed by most commands. Last, one that may leave no file to edit."""
    if is_foreign:
        ways = [spoilers.messages] * random.choice([1, 3, 8])
    else:
        spared, count = random.choice([((), 5), (spoilers.LINKS, 10), (spoilers.LINKS, 25)])
        ways = [partial(spoilers.subtle_cells, spared=spared)] * count
        ways += random.choice([[], [spoilers.cells], [spoilers.columns], [spoilers.facts], [spoilers.facts]])
    ways += random.choice([[], [], [spoilers.bytes_in], [spoilers.entries]])
    return [way(random, folder) for way in ways]


def main(scratch, seeds):
    cap_memory()
    inputs = sound_inputs(scratch)
    names = {sound: subject(sound) for sound in inputs.values()}
    for seed in seeds:
        gc.collect()  # or the databases of earlier seeds would count against the cap
        faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
        kind, sound = list(inputs.items())[seed % len(inputs)]
        spoilt = spoilers.copy(sound, scratch / "spoilt")
        done = spoil(Random(seed), spoilt, kind in FOREIGN)
        print(f"seed {seed}: {kind}: {done}", file=sys.stderr)
        lines = [line for line in LINES if line not in _SLOW or line == _SLOW[seed % len(_SLOW)]]
        for line, problem in problems(spoilt, sound, names[sound], scratch, lines):
            print(json.dumps({"seed": seed, "spoilt": [kind, *done], "command": line, "problem": problem}), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), range(*map(int, sys.argv[2:])))
