"""Ways to spoil a copy of a recording, a dump or a graph. Each random one returns what it did."""

import json
import math
import os
import shutil
import zlib
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from opscope.formats import protos
from opscope.formats.tfrecord import RecordFile, framed
from opscope.recording.database import connect
from opscope.recording.schema import FACTS, TABLES
from opscope.recording.soundness import flaws
from opscope.recording.vocabulary import Cause, Harm, Kind, Phase

STORED = Path(__file__).parents[1] / "format_1"
ODD = "\x1b]0;T\x07\x1b[31m<script>x()</script>\"'><img src=x onerror=y>[bold red][/x]\u202e'; DROP--$\\frac{$é"
NUMBERS = [0, 1, 2, 7, -1, -7, 10**6, 2**30 - 1, 2**31 - 1, 10**14, 2**62 - 1, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 1e308, -1e308, 5e-324, math.inf, -math.inf, math.nan]
ATTRIBUTES = [json.dumps(dict.fromkeys(("dim", "eps", "exponent", "p", "elements"), v)) for v in ("x", [[]], 10**400)]
TEXTS = ["", ODD, "x" * 20_000, "\0", "O", "float" + "9" * 5000, "[]", "[" * 5000, "received", "input", *ATTRIBUTES]
JSON = [None, True, -1, 2**20, 2**61, 10**30, 1e300, math.nan, "", ODD, "\ud800", [], [1], [ODD], {}, {ODD: ODD}]
JSON += [{"text": 5}, [{"text": 5, "hides_harm": None}], json.loads("[" * 600 + "]" * 600)]
WORDS = {"kind": [*Kind, *Harm], "cause": [*Cause], "phase": [*Phase], "dtype": ["bool", "int64", "float16", "string"]}
# One of these that is spoilt ends most analyses early, before they can meet the other values.
LINKS = ("id", "seq", "site", "stack", "file", "flow", "birth", "graph", "user_frame", "library_frame", "forward_site")
_DATABASE = connect()


def copy(name, folder):
    shutil.rmtree(folder, ignore_errors=True)
    return Path(shutil.copytree(STORED / name, folder))


def rewrite(segment, data):
    """With the checksum that a writer would have given it."""
    segment.unlink()
    segment.with_name(f"{segment.name.partition('.')[0]}.{zlib.crc32(data):08x}.parquet").write_bytes(data)


def change_rows(segment, change):
    sink = pa.BufferOutputStream()
    pq.write_table(change(pq.ParquetFile(segment).read()), sink, compression="zstd", store_schema=False)
    rewrite(segment, bytes(sink.getvalue()))


def with_column(rows, name, cells):
    try:
        column = pa.array(cells, rows[name].type)
    except (pa.ArrowException, OverflowError, TypeError):
        column = pa.array(cells)
    return rows.set_column(rows.column_names.index(name), name, column)


def edit(folder, table, **changes):
    """Apply a function to each cell of some columns, in every process."""
    for name, change in changes.items():
        for segment in list(folder.glob(f"*/{table}/*.parquet")):
            change_rows(segment, lambda rows, n=name, f=change: with_column(rows, n, [*map(f, rows[n].to_pylist())]))


def edit_facts(folder, **facts):
    for file in folder.glob("*/process.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | facts))


def _value(random, kind):
    if random.random() < 0.25:
        return None
    if pa.types.is_list(kind):
        return [_value(random, kind.value_type) for _ in range(random.choice([0, 1, 1, 2, 3, 70]))]
    if pa.types.is_integer(kind):
        return random.choice([number for number in NUMBERS if abs(number) < 2 ** (kind.bit_width - 1)])
    by_kind = {pa.float64(): FLOATS, pa.bool_(): [False, True], pa.binary(): [b"", b"abc"]}
    return random.choice(by_kind.get(kind, TEXTS))


def _files(folder, pattern):
    return sorted(path for path in folder.glob(pattern) if path.is_file() and not path.is_symlink())


def _columns_of(segment):
    """A stored recording lacks those that were added since."""
    with suppress(pa.ArrowException, OSError):
        return [name for name in pq.read_schema(segment).names if name in TABLES[segment.parent.name]]
    return []


def cells(random, folder, spared=()):
    """Values of the column's own type, in one row or in all."""
    choices = [(path, name) for path in _files(folder, "*/*/*.parquet") for name in _columns_of(path)]
    segment, name = random.choice([choice for choice in choices if choice[1] not in spared])
    rows = pq.ParquetFile(segment).read()
    old, value = rows[name].to_pylist(), _value(random, rows[name].type)
    if name in WORDS and random.random() < 0.7:
        value = str(random.choice(WORDS[name]))
    ways = {"shuffled": random.sample(old, len(old)), "all": [value] * len(old), "last": [*old[:-1], value]}
    ways["some"] = [random.choice([cell, value]) for cell in old]
    way = random.choice(list(ways))
    change_rows(segment, lambda rows: with_column(rows, name, ways[way]))
    return f"{segment.parent.name}.{name}: {way} {value!a:.60}"


def subtle_cells(random, folder, spared=()):
    """Such values as the reader lets through, which therefore reach the analyses."""
    while True:
        before = {path: path.read_bytes() for path in _files(folder, "*/*/*.parquet")}
        done = cells(random, folder, spared)
        after = set(_files(folder, "*/*/*.parquet"))
        if not flaws(_DATABASE, {path: path.parent.name for path in after - set(before)}):
            return done
        (old,), (new,) = set(before) - after, after - set(before)
        new.unlink()
        old.write_bytes(before[old])


def columns(random, folder):
    segment = random.choice(_files(folder, "*/*/*.parquet"))
    name = random.choice(pq.ParquetFile(segment).schema_arrow.names)
    value = random.choice(["x", 1, 1.5, True, None, [1], [["x"]], {"a": 1}, b"\xff"])
    extra = random.choice(["rank", "attempt", "filename", name.upper(), ODD])
    ways = {
        "dropped": lambda rows: rows.drop_columns([name]),
        f"made {value}": lambda rows: rows.drop_columns([name]).append_column(name, [[value] * len(rows)]),
        f"beside {extra!a}": lambda rows: rows.append_column(extra, [[value] * len(rows)]),
        "emptied": lambda rows: rows.slice(0, 0),
        "doubled": lambda rows: pa.concat_tables([rows, rows]),
    }
    way = random.choice(list(ways))
    change_rows(segment, ways[way])
    return f"{segment.parent.name}.{name} {way}"


def facts(random, folder):
    file = random.choice([*_files(folder, "*/process.json") * 4, folder / "opscope.json"])
    document = holder = json.loads(file.read_text())
    key = random.choice(sorted({*document, *FACTS}))
    while isinstance(holder, dict) and key in holder and holder[key] and random.random() < 0.6:
        inner = holder[key][0] if key in ("gaps", "alarms") and isinstance(holder[key], list) else holder[key]
        if not isinstance(inner, dict) or not inner:
            break
        holder, key = inner, random.choice(sorted(inner))
    holder[key] = value = random.choice(JSON)
    if is_dropped := random.random() < 0.1:
        del holder[key]
    file.write_text(json.dumps(document))
    return f"{file.name}: {key!a} {'dropped' if is_dropped else json.dumps(value)[:60]}"


def bytes_in(random, folder):
    file = random.choice(_files(folder, "**/[!.]*"))
    data = bytearray(file.read_bytes() or b"x")
    at = random.randrange(len(data))
    data[at : random.choice([at + 1, at + 1, len(data)])] = random.randbytes(1)
    if file.suffix == ".parquet" and random.random() < 0.7:
        rewrite(file, bytes(data))
    else:
        file.write_bytes(data)
    return f"{file.relative_to(folder)} from byte {at}"


def _sparse(path, size):
    with path.open("wb") as file:
        file.truncate(size)


STAND_INS = {
    "nothing": lambda path: None,
    "an empty file": Path.touch,
    "an empty folder": Path.mkdir,
    "a named pipe": os.mkfifo,
    "a link to a device": lambda path: path.symlink_to("/dev/zero"),
    "a link to itself": lambda path: path.symlink_to(path),
    "a link to its folder": lambda path: path.symlink_to(path.parent),
    "a link to nothing": lambda path: path.symlink_to("gone"),
    "a huge file": lambda path: _sparse(path, 2**36),
}


def replace(path, stand_in):
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    STAND_INS[stand_in](path)


def entries(random, folder):
    path, stand_in = random.choice(sorted(folder.rglob("[!.]*"))), random.choice(list(STAND_INS))
    replace(path, stand_in)
    return f"{path.relative_to(folder)} is {stand_in}"


def _spoil_message(random, message):
    field = random.choice([field for field, _ in message.ListFields()] * 4 + list(message.DESCRIPTOR.fields))
    held = getattr(message, field.name)
    is_repeated = hasattr(held, "__len__") and not isinstance(held, str | bytes)
    if field.message_type:
        inner = list(held.values() if hasattr(held, "values") else held) if is_repeated else [held]
        if inner and hasattr(inner[0], "ListFields") and random.random() < 0.9:
            return f"{field.name}.{_spoil_message(random, random.choice(inner))}"
    for value in random.sample(choices := [*NUMBERS, *FLOATS, *TEXTS[:4], b"\xff", "a:0", "^a"], len(choices)):
        try:
            if random.random() < 0.05 or field.message_type:
                message.ClearField(field.name)
                return f"{field.name} cleared"
            if not is_repeated:
                setattr(message, field.name, value)
            elif held and random.random() < 0.7:
                held[random.randrange(len(held))] = value
            else:
                held.append(value)
        except (TypeError, ValueError):
            continue
        return f"{field.name} = {value!a:.40}"


def messages(random, folder):
    """One field of a protocol buffer, which stays well formed."""
    file = random.choice([file for file in _files(folder, "**/*") if file.stat().st_size])
    if file.name.startswith("tfdbg_events"):
        records = [protos.DebugEvent.FromString(payload) for _, payload in RecordFile(file).read()]
        done = _spoil_message(random, random.choice(records))
        file.write_bytes(b"".join(framed(record.SerializeToString()) for record in records))
    else:
        kinds = {"saved_model.pb": protos.SavedModel, "saved_model_debug_info.pb": protos.GraphDebugInfo}
        message = kinds.get(file.name, protos.Event).FromString(file.read_bytes())
        done = _spoil_message(random, message)
        file.write_bytes(message.SerializeToString())
    return f"{file.name[-30:]}: {done}"
