"""Each target makes a mutant of one of our files from a seed, and uses it as a user would."""

import contextlib
import copy
import functools
import json
import random
from pathlib import Path

import numpy as np
import onnx
import onnx.printer
from google.protobuf import json_format

import jaxgraph
from jaxgraph.compiler import examples
from jaxgraph.converters.importing.frontier import Frontier, import_stage, types_of
from tests.fuzz import mutators
from tests.provenance.networks import compiled, looping, staged
from tests.rewrites.random_graphs import random_model
from tests.support import parse

TESTS = Path(__file__).parents[1]
STORED = TESTS / "provenance" / "stored"


@functools.cache
def dumps():
    """Texts, each with its source map."""
    program = compiled(looping)
    stored = (
        (STORED / "version_1.hlo").read_text(),
        jaxgraph.SourceMap.load(STORED / "version_1.json"),
    )
    logged = "".join(
        f"I0101 10:00:01.5 7 a.cc:9] {line}" for line in program.hlo().splitlines(True)
    )
    own = program.hlo(), program.stablehlo(), logged
    return [stored, *((text, program.source_map()) for text in own)]


@functools.cache
def own_models():
    paths = sorted([*TESTS.glob("cases/*.onnxtxt"), *TESTS.glob("fuzz/seeds/*.onnxtxt")])
    return [
        *(parse(path.read_text().split("\n", 1)[1]) for path in paths),
        *(random_model(random.Random(seed))[0] for seed in range(4)),
        onnx.load(TESTS / "export" / "stored" / "version_1.onnx"),
        staged()[0],
    ]


@functools.cache
def op_models():
    """ONNX's own test of each op, with the integers that decide shapes made constant."""
    from onnx.backend.test.case.node import collect_testcases

    models = []
    for case in collect_testcases(None):
        if "expanded" not in case.name:
            models.append(model := case.model)
            for value, data in list(zip(model.graph.input, case.data_sets[0][0], strict=False))[1:]:
                if isinstance(data, np.ndarray) and data.dtype == np.int64:
                    model.graph.initializer.append(onnx.numpy_helper.from_array(data, value.name))
                    model.graph.input.remove(value)
    return models


def hlo(rng, folder):
    text, source_map = rng.choice(dumps())
    jaxgraph.annotate(
        mutators.some(mutators.of_text, text, rng) + "\n", rng.choice([source_map, None])
    )


def source_map(rng, folder):
    text, original = rng.choice(dumps()[:3])
    original.save(path := folder / "map.json")
    if rng.random() < 0.1:
        path.write_bytes(mutators.some(mutators.of_bytes, path.read_bytes(), rng))
    else:
        path.write_text(
            json.dumps(mutators.some(mutators.of_json, json.loads(path.read_text()), rng))
        )
    loaded = jaxgraph.SourceMap.load(path)
    for node in loaded.nodes():
        str(loaded.explain(node.id))
        loaded.kernels(node.id)
    for kernel in loaded.kernels():
        loaded.nodes(kernel.name)
    with contextlib.suppress(jaxgraph.Error):
        str(jaxgraph.diff(loaded, original))
    loaded.save(path)
    jaxgraph.annotate(text, loaded)


def model_bytes(rng, folder):
    data = rng.choice(own_models()).SerializeToString()
    use(mutators.some(mutators.of_bytes, data, rng), rng)


def model_text(rng, folder):
    model = rng.choice(own_models())
    if rng.random() < 0.5:
        text = mutators.some(mutators.of_text, onnx.printer.to_text(model), rng)
    else:
        text = json.dumps(mutators.some(mutators.of_json, json_format.MessageToDict(model), rng))
    use(text.encode(), rng)


def model_structure(rng, folder):
    use(mutators.some(mutators.of_model, copy.deepcopy(rng.choice(own_models())), rng), rng)


def op_structure(rng, folder):
    use(mutators.some(mutators.of_model, copy.deepcopy(rng.choice(op_models())), rng), rng)


def use(source, rng):
    """XLA takes far longer than the import, so only some mutants get that far."""
    model = jaxgraph.load(source)
    repr(model)
    model._compiler.require_support()
    feed, _ = examples.complete(model._compiler.interface, {})
    if rng.random() < 0.15:
        program = model.compile(feed)
        str(program.graph)
        program.source_map()
        if not any(node.op_type == "Loop" for node in model._compiler.source.origins().values()):
            program.run(feed)  # a loop is free to run for ever
    else:
        types = types_of(model._compiler.interface.accept(feed))
        import_stage(Frontier.of(model._compiler.source.graph), types, {}, model._compiler.dialect)


QUICK = [hlo, source_map, model_bytes, model_text, model_structure]
ALL = {target.__name__: target for target in (*QUICK, op_structure)}
