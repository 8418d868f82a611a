"""A model's files and a caller's arrays are never harmed. Forks and pickles get an error."""

import copy
import os
import pickle
import shutil
from pathlib import Path

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import onnx
import pytest

import jaxgraph
from jaxgraph.converters.export import saving
from jaxgraph.util.memory import aligned_bytes
from tests.faults.writers import command
from tests.files.capped import run_capped
from tests.support import assert_same, floats, oracle, parse

FEED, W = {"x": floats(4, 300)}, floats(4, 300, seed=1)
DATA = "m.onnx.data"


def network(w=W):
    return parse("g (float[4,300] x) => (float[4,300] y) { a = Mul(x, w)  y = Erf(a) }", w=w)


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Works in a folder with a model, its data and links to them, none of which may change."""
    monkeypatch.chdir(tmp_path)
    onnx.save(network(), "m.onnx", save_as_external_data=True, location=DATA)
    onnx.save(onnx.load("m.onnx", load_external_data=False), "t.json")
    os.symlink(DATA, "link")
    os.symlink("t.json", "text.onnx")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    yield
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize("model", ["m.onnx", "t.json"])
@pytest.mark.parametrize(
    "line",
    ["run -o", "report -o", "report --profile -o", "optimize -o", "kernels --save", "dump --save"]
    + [f"profile --{form}" for form in ("json", "csv", "perfetto")],
)
def test_no_command_replaces_external_data(files, model, line):
    for output in DATA, "link":
        with pytest.raises(jaxgraph.Error, match="is the model's external data"):
            command(f"{line} {output} {model}", "")


def test_no_method_replaces_the_model_or_its_data(files):
    program = jaxgraph.load("m.onnx").compile()
    profile = program.profile(FEED, runs=1)
    results = [program.report, program.source_map().save, lambda to: program.dump(FEED, save=to)]
    results += [profile.to_json, profile.to_csv, profile.to_perfetto]
    models = [program.to_onnx, lambda to: jaxgraph.write_weights("m.onnx", {"w": -W}, to)]
    for write in results + models:
        for output in DATA, "link":
            with pytest.raises(jaxgraph.Error, match="is the model's external data"):
                write(output)
    for write in results:
        with pytest.raises(jaxgraph.Error, match="is the model,"):
            write(Path("m.onnx").absolute())


def test_a_reproduction_does_not_replace_the_model_that_it_is_of(tmp_path):
    def mismatch(source):
        return jaxgraph.load(source, custom_ops={("", "Erf"): jnp.tanh}).verify(FEED)

    onnx.save(network(), tmp_path / "model.onnx")
    with pytest.raises(jaxgraph.Error, match="is the model,"):
        mismatch(tmp_path / "model.onnx").reproduce(tmp_path)


def test_an_export_keeps_the_data_that_a_copy_of_its_target_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "LARGEST_FILE", 1000)
    jaxgraph.write_weights(network(), {}, tmp_path / "out.onnx")
    original = shutil.copy(tmp_path / "out.onnx", tmp_path / "original.onnx")
    jaxgraph.write_weights(original, {"w": -W}, tmp_path / "out.onnx")
    assert_same(oracle(original, FEED), oracle(network(), FEED))
    assert_same(oracle(tmp_path / "out.onnx", FEED), oracle(network(-W), FEED))


@pytest.mark.parametrize("output", ["t.json", "text.onnx", "o.TXTPB", "o.onnxtext", "o.onnxtxt"])
def test_binary_is_never_written_under_the_name_of_a_text_form(files, output):
    for line in f"optimize t.json -o {output}", f"demo --save {output}":
        with pytest.raises(jaxgraph.Error, match="names a text form"):
            command(line, "")
    with pytest.raises(jaxgraph.Error, match="names a text form"):
        jaxgraph.write_weights("t.json", {}, output)


def test_write_weights_reads_a_text_model_with_external_data(files):
    jaxgraph.write_weights("t.json", {}, "out.onnx")
    assert_same(oracle("out.onnx", FEED), oracle(network(), FEED))


# The input is read last, long after the call has returned.
SLOW = """g (float[{0}] x, float[256,256] m) => (float[{0}] y, x) {{
    a = MatMul(m, m)  b = MatMul(a, a)  c = MatMul(b, b)  zero = ReduceMax<keepdims = 0>(c)
    {1}
}}"""
LAST = {
    "plain": "y = Add(x, zero)",
    "random": "r = RandomUniformLike(zero)  z = Mul(r, zero)  y = Add(x, z)",
    "staged": "found = NonZero(m)  k = Size(found)  n = Cast<to = 1>(k)  y = Sum(x, zero, n)",
}


@pytest.mark.parametrize(
    ("kind", "size"), [*((kind, 2**15) for kind in (*LAST, "to_jax")), ("plain", 16)]
)
def test_once_a_call_returns_its_inputs_may_change(kind, size):
    model = jaxgraph.load(parse(SLOW.format(size, LAST.get(kind, LAST["plain"]))))
    function, params = model.to_jax() if kind == "to_jax" else (None, None)
    call = (lambda inputs: function(params, inputs)) if function else model.compile()
    x = aligned_bytes(4 * size).view(np.float32)  # which XLA would read in place
    for _ in range(10):
        x[:] = 1
        outputs = call({"x": x, "m": np.zeros((256, 256), np.float32)})
        x[:] = 0
        assert all((np.asarray(each) == 1).all() for each in outputs.values())


@pytest.mark.pytorch
def test_once_a_call_returns_a_tensor_of_pytorchs_may_change():
    torch = pytest.importorskip("torch")
    text = SLOW.format(2**15, "w = Cast<to = 1>(x)  y = Add(w, zero)")
    program = jaxgraph.load(parse(text.replace("float", "bfloat16", 1))).compile()
    for _ in range(10):
        x = torch.ones(2**15, dtype=torch.bfloat16)
        outputs = program({"x": x, "m": np.zeros((256, 256), np.float32)})
        x.zero_()
        assert (np.asarray(outputs["y"]) == 1).all() and outputs["x"].dtype == ml_dtypes.bfloat16


def test_pickling_says_what_to_do_and_copying_works():
    model = jaxgraph.load(network())
    program = model.compile()
    for item in model, program, model.to_jax()[0], jaxgraph.backend.prepare(network()):
        with pytest.raises(jaxgraph.Error, match=r"cannot be pickled.*jaxgraph\.load"):
            pickle.dumps(item)
    model.run(FEED)
    for twin in copy.copy(model), copy.deepcopy(model), copy.deepcopy(program):
        assert_same(twin.run(FEED), oracle(network(), FEED))


IN_A_PROCESS = """
import os, signal, numpy as np, onnx.parser, jaxgraph

def load(graph):
    header = '<ir_version: 10, opset_import: ["": 17]>'
    return jaxgraph.load(onnx.parser.parse_model(header + graph))

def attempt(*calls):
    for call in calls:
        try:
            print(call(), flush=True)
        except jaxgraph.Error as error:
            print(error, flush=True)

def forked(*calls):
    if not (child := os.fork()):
        signal.alarm(200)
        attempt(*calls)
        os._exit(0)
    os.waitpid(child, 0)

model, feed = load("g (float x) => (y) { y = Neg(x) }"), {"x": np.float32(1)}
forked(lambda: model.run(feed)["y"])
program, (function, params) = model.compile(), model.to_jax()
forked(
    lambda: model.run(feed), model.compile, model.to_jax, lambda: program(feed),
    lambda: program.run(feed), program.export, lambda: function(params, feed),
)
attempt(lambda: program.run(feed)["y"])

scores = load('''g (float[40000,64] a, float[64,40000] b) => (y) {
    s = MatMul(a, b)  p = Softmax(s)  y = MatMul(p, a)
}''')
attempt(lambda: scores.run({"a": np.ones((40000, 64), "f"), "b": np.ones((64, 40000), "f")}))
"""


def test_a_fork_and_a_fused_kernel_without_memory():
    early, *late, parent, memory = run_capped(IN_A_PROCESS).splitlines()
    assert early == parent == "-1.0"
    assert len(late) == 7 and all("forked" in line and '"spawn"' in line for line in late)
    assert "not enough memory" in memory
