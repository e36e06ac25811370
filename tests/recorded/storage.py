"""The records on disk: JSON with one case a line.

Most runs have the same files and tensors, so each list of names is kept once, in `names.json`, and a run has its key.
"""

import hashlib
import json
from functools import cache
from pathlib import Path

HERE = Path(__file__).resolve().parent


@cache
def read(kind):
    return json.loads((HERE / f"{kind}.json").read_text(encoding="utf-8"))


def write(kind, records):
    # Seven digits are all that float32 has.
    rounded = json.loads(json.dumps(records), parse_float=lambda text: float(f"{float(text):.7g}"))
    lines = [f"{json.dumps(name)}: {json.dumps(record)}" for name, record in rounded.items()]
    (HERE / f"{kind}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    read.cache_clear()


def read_runs():
    lists = read("names")
    runs = {}
    for name, run in read("runs").items():
        tensor_names = {file: lists[key] for file, key in run["tensor_names"].items()}
        runs[name] = run | {"files": lists[run["files"]], "tensor_names": tensor_names}
    return runs


def write_runs(runs):
    lists = {}

    def key_of(names):
        key = hashlib.sha256(json.dumps(names).encode()).hexdigest()[:8]
        lists[key] = names
        return key

    shortened = {}
    for name, run in runs.items():
        tensor_names = {file: key_of(names) for file, names in run["tensor_names"].items()}
        shortened[name] = run | {"files": key_of(run["files"]), "tensor_names": tensor_names}
    write("runs", shortened)
    write("names", lists)
