"""What `record.py` has written, and ONNX Runtime as the reference for the seeded decoders."""

import functools
import gzip
import json
from pathlib import Path

import numpy as np

import jaxgraph
from tests.state import decoders
from tests.support import floats, reference_session

FOLDER = Path(__file__).with_name("recorded")
SEEDED = {"spelled_out": decoders.spelled_out, "built": decoders.built}


@functools.cache
def model(name):
    """The tests share it, and so its programs."""
    if name in SEEDED:
        return jaxgraph.load(SEEDED[name](layers=2))
    return jaxgraph.load(gzip.decompress((FOLDER / f"{name}.onnx.gz").read_bytes()))


def recorded(name, case):
    return json.loads((FOLDER / "transformers.json").read_text())[name][case]


def encoder_states():
    return floats(3, 10, 16)


@functools.cache
def reference(name):
    """A function from one row of ids to its next logits, without a cache."""
    proto = SEEDED[name](layers=2)
    run, names = reference_session(proto), {each.name for each in proto.graph.input}

    def logits(row):
        feed = next(decoders.steps(proto, np.ones((1, len(row))), [])) | decoders.empty_cache(1)
        feed["input_ids"] = np.array([row])
        return run({name: x for name, x in feed.items() if name in names})["logits"][0, -1]

    return logits


def greedy(name, rows, count):
    def reply(row):
        ids = list(row)
        for _ in range(count):
            ids.append(int(reference(name)(ids).argmax()))
        return ids[len(row) :]

    return list(map(reply, rows))


def joined(*turns):
    return [[id for part in parts for id in part] for parts in zip(*turns, strict=True)]
