"""Compiled programs outlive the process."""

import os
import subprocess
import sys

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import onnx
import pytest

import jaxgraph
from jaxgraph.util.cache_folder import CacheFolder
from tests.graphs import compilations
from tests.state import decoders
from tests.support import assert_same, floats, oracle, parse

FEED = {"x": floats(3, 300), "unused": floats(1)}


def layer(seed=0, bias=1.0, name="dense"):
    text = f"""g (float[n, 300] x, float[1] unused) => (y) {{
        [{name}] h = MatMul(x, w)  [shift] y = Add(h, bias) }}"""
    return parse(text, w=floats(300, 300, seed=seed) / 16, bias=np.float32(bias))


def compiles(folder, model, feed=FEED, **options):
    with compilations() as seen:
        outputs = jaxgraph.load(model, cache_dir=folder).run(feed, **options)
    assert_same(outputs, oracle(model, feed))
    return len(seen)


def test_a_second_process_compiles_nothing(tmp_path):
    onnx.save(model := layer(), path := tmp_path / "m.onnx")
    command = ["run", str(path), "--dim", "n=3", "--cache-dir", str(tmp_path / "cache")]
    subprocess.run([sys.executable, "-m", "jaxgraph", *command], check=True, capture_output=True)
    assert compiles(tmp_path / "cache", model) == 0
    (entry,) = (tmp_path / "cache").iterdir()
    assert entry.stat().st_size < path.stat().st_size / 4


def test_what_changes_a_program_changes_its_entry(tmp_path):
    assert compiles(tmp_path, layer()) == 1
    assert compiles(tmp_path, layer(seed=1)) == 0  # weights are arguments
    assert compiles(tmp_path, layer(bias=2.0)) == 1
    assert compiles(tmp_path, layer(name="other")) == 1
    assert compiles(tmp_path, layer(), precision="highest") == 1
    assert compiles(tmp_path, layer(), FEED | {"x": floats(2, 300)}) == 1


def test_names_and_source_maps_survive(tmp_path):
    first, second = (jaxgraph.load(layer(), cache_dir=tmp_path).compile(FEED) for _ in range(2))
    assert "onnx[dense]" in second.hlo()
    assert list(second.kernels()) == list(first.kernels())
    assert second.explain("dense") == first.explain("dense")
    assert second.profile(FEED, runs=1).by_node.keys() == {"dense", "shift"}
    assert_same(
        np.asarray(second(FEED | {"x": jnp.asarray(FEED["x"])})["y"]), first.run(FEED)["y"], 0
    )


def test_a_state_and_its_buckets(tmp_path):
    proto, results = decoders.built(), []
    for expected in (2, 0):
        decoder = jaxgraph.load(proto, cache_dir=tmp_path).with_state(decoders.STATE)
        with compilations() as seen:
            results.append(
                [decoder.run(x) for x in decoders.steps(proto, np.ones((1, 4)), [1] * 3)]
            )
        assert len(seen) == expected
    assert_same(*results, 0)


def test_strided_inputs_small_types_and_stages(tmp_path):
    text = """g (float[4, 4] x) => (y) {
        scale = ReduceMax<keepdims=0>(x)  w = DequantizeLinear(codes, scale)
        z = Mul(x, w)  y = NonZero(z) }"""
    codes = np.arange(-8, 8).reshape(4, 4).astype(ml_dtypes.int4)
    model, feed = parse(text, 21, codes=codes), {"x": np.maximum(floats(4, 4), 0).T}
    assert [compiles(tmp_path, model, feed) for _ in range(2)] == [2, 0]


def test_a_custom_op_is_keyed_by_what_it_computes(tmp_path):
    model = parse("g (float[2] x) => (y) { y = Relu(x) }")
    for function in (jnp.sin, jnp.cos, jnp.sin):
        loaded = jaxgraph.load(
            model, custom_ops={("", "Relu"): lambda x, f=function: f(x)}, cache_dir=tmp_path
        )
        assert loaded.run({"x": np.zeros(2, np.float32)})["y"][0] == (function is jnp.cos)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    "damage", [lambda x: x[:-9], lambda x: b"", lambda x: x[:99] + b"?" + x[100:]]
)
def test_a_damaged_entry_is_rebuilt(tmp_path, damage):
    compiles(tmp_path, layer())
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(tmp_path, layer()) for _ in range(2)] == [1, 0]


def test_the_folder_is_bounded_and_keeps_the_users_files(tmp_path):
    (mine := tmp_path / "notes.txt").write_bytes(bytes(5000))
    folder = CacheFolder(tmp_path, 2500)
    for key in (b"a", b"b"):
        folder.write(key, bytes(1000))
    for file in tmp_path.iterdir():
        os.utime(file, (0, 0))
    assert folder.read(b"a")
    folder.write(b"c", bytes(1000))
    assert [folder.read(key) is not None for key in (b"a", b"b", b"c")] == [True, False, True]
    assert mine.exists()


def test_a_folder_that_cannot_be_used(tmp_path):
    (file := tmp_path / "file").touch()
    with pytest.raises(jaxgraph.Error, match="cannot make the folder"):
        jaxgraph.load(layer(), cache_dir=file)
    model = jaxgraph.load(layer(), cache_dir=(folder := tmp_path / "cache"))
    folder.rmdir()
    folder.touch()
    with pytest.warns(jaxgraph.PerformanceWarning, match="the cache is not kept"):
        assert_same(model.run(FEED), oracle(layer(), FEED))
