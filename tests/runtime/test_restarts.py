"""A second process gets from `cache_dir` only what it would have compiled itself."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxgraph
from jaxgraph.runtime import stored
from tests.graphs import compilations
from tests.support import assert_same, floats, oracle, parse

ROOT = Path(__file__).parents[2]
X = floats(4, 4)
STORED = {
    "topk": "k = Constant<value=int64[1] {2}>()  y, i = TopK(x, k)",
    "sort": "k = Constant<value=int64[1] {4}>()  y, i = TopK<largest=0>(x, k)",
    "fft": "a = Constant<value=int64[1] {2}>()  z = Unsqueeze(x, a)  y = DFT(z)",
    "random": "y = RandomNormalLike<seed=3.0>(x)",
}
FOREIGN = {"det": "y = Det(x)", "callback": "y = Sin(x)", "print": "y = Cos(x)"}
CHILD = """
import json, os, sys
import jax, numpy as np
import jaxgraph
from tests.graphs import compilations
from tests.support import floats, parse

def printing(x):
    jax.debug.print("the custom op ran")
    return jax.numpy.cos(x)

folder, models, prelude = json.loads(sys.argv[1])
jax.numpy.ones(2).block_until_ready()  # XLA has now read its flags
exec(prelude)
ops = {("", "Sin"): lambda x: jax.pure_callback(np.sin, x, x), ("", "Cos"): printing}
found = {}
for name, nodes in models.items():
    model = parse(f"g (float[4, 4] x) => (y) {{ {nodes} }}")
    with compilations() as seen:
        y = jaxgraph.load(model, custom_ops=ops, cache_dir=folder).run({"x": floats(4, 4)})["y"]
    found[name] = len(seen), y.tolist()
jax.effects_barrier()
print(json.dumps(found))
"""


def model(nodes):
    return parse(f"g (float[4, 4] x) => (y) {{ {nodes} }}")


def in_new_process(folder, models, prelude="", **environment):
    """For each model its compilations and its result, and what else was printed."""
    command = [sys.executable, "-c", CHILD, json.dumps([str(folder), models, prelude])]
    environment = os.environ | {"XLA_FLAGS": ""} | environment
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    *printed, last = done.stdout.splitlines()
    return json.loads(last), printed


def test_only_a_program_that_needs_no_other_code_is_stored(tmp_path):
    models = STORED | FOREIGN
    (first, _), (second, printed) = (in_new_process(tmp_path, models) for _ in range(2))
    assert {k: x[0] for k, x in second.items()} == {k: int(k in FOREIGN) for k in models}
    assert len(list(tmp_path.iterdir())) == len(STORED)
    assert printed == ["the custom op ran"]
    assert second.pop("random")[1] == first["random"][1]
    for name, (_, y) in second.items():
        assert_same(np.array(y, np.float32), oracle(model(models[name]), {"x": X})["y"])


def test_the_key_has_the_settings_that_xla_compiles_with(tmp_path):
    def compiles(prelude="", **environment):
        return in_new_process(tmp_path, {"": "y = Exp(x)"}, prelude, **environment)[0][""][0]

    fast = "--xla_cpu_enable_fast_math=true"
    assert compiles("os.environ['XLA_FLAGS'] = ''", XLA_FLAGS=fast) == 1
    assert compiles() == 1
    assert compiles(f"os.environ['XLA_FLAGS'] = {fast!r}") == 0  # too late, so it is a clean one
    assert compiles(XLA_FLAGS=fast) == 0
    assert compiles("jax.config.update('jax_optimization_level', 'O1')") == 1
    assert compiles(JAX_OPTIMIZATION_LEVEL="O1") == 0
    # XLA holds these in a map, whose order may differ between processes.
    extra = "--xla_backend_extra_options=" + ",".join(f"xla_cpu_unused_{x}=1" for x in "abcdef")
    assert [compiles(XLA_FLAGS=extra) for _ in range(2)] == [1, 0]


@pytest.mark.parametrize(
    "file", ["ops/family/new.py", "ops/division.py", "runtime/lowering.py", "ir/types.py"]
)
def test_the_key_has_our_own_source(tmp_path, monkeypatch, file):
    others = shutil.ignore_patterns("__pycache__", "converters", "rewrites", "views")
    root = shutil.copytree(ROOT / "jaxgraph", tmp_path / "jaxgraph", ignore=others)
    monkeypatch.setattr(stored, "__file__", str(root / "runtime" / "stored.py"))
    before = stored._own_version.__wrapped__()
    (root / file).parent.mkdir(exist_ok=True)
    with (root / file).open("a") as source:
        source.write("changed = True\n")
    assert stored._own_version.__wrapped__() != before


@pytest.mark.parametrize("failure", [TypeError, ImportError, AttributeError])
def test_what_jax_cannot_restore_is_compiled_again(tmp_path, monkeypatch, failure):
    def fail(*_):
        raise failure("JAX has changed")

    proto = model("y = Exp(x)")
    jaxgraph.load(proto, cache_dir=tmp_path).run({"x": X})
    monkeypatch.setattr(stored, "_compiled", fail)
    with compilations() as seen:
        outputs = jaxgraph.load(proto, cache_dir=tmp_path).run({"x": X})
    assert_same(outputs, oracle(proto, {"x": X}))
    assert len(seen) == 1
