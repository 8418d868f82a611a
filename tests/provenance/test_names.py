"""Any name comes back exactly, whatever JAX and XLA would do to it."""

import re
import subprocess
import sys
import textwrap

import pytest
from onnx import TensorProto, helper

import jaxgraph
from jaxgraph.ir import scopes
from tests.provenance.networks import TARGETS
from tests.support import parse

AWKWARD = [
    "a@b",
    'say "hi"',
    "it's",
    "line\nbreak\ttab",
    "a|b]c[d",
    "onnx[fake]",
    "100%25 %+ab",
    "back\\slash",
    "a;b, calls=%x",
    "größe/层/🙂",
    "x" * 5000,
    "y" * 1020,
]


def chain(names):
    kinds = ["Sin", "Softmax", "Relu"]
    nodes = [
        helper.make_node(kinds[i % 3], [f"t{i}"], [f"t{i + 1}"], name=name)
        for i, name in enumerate(names)
    ]
    ends = [
        helper.make_tensor_value_info(f"t{i}", TensorProto.FLOAT, [4, 8]) for i in (0, len(names))
    ]
    graph = helper.make_graph(nodes, "chain", ends[:1], ends[1:])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


@pytest.mark.parametrize("target", TARGETS)
def test_awkward_names_are_recorded_and_saved(target, tmp_path):
    program = jaxgraph.load(chain([*AWKWARD, "", "twin", "twin"])).compile(target=target)
    program.source_map().save(tmp_path / "map.json")
    kernels = jaxgraph.SourceMap.load(tmp_path / "map.json").kernels()
    recorded = {id for kernel in kernels for id in kernel.nodes if id not in kernel.inferred}
    assert recorded == {*AWKWARD, "Sin#12", "twin", "twin#14"}
    assert max(map(len, re.findall(r'op_name="([^"]*)"', program.hlo()))) < 1024


@pytest.mark.parametrize("name", [*AWKWARD[:10], "lone \udc80 surrogate"])
def test_a_token_survives_what_wraps_it(name):
    token = scopes.encode([name, "other"])
    assert re.fullmatch(r"[ -~]*", token)
    assert not re.search(r"""[@"'\\]""", token)
    found = scopes.decode(f"jit(f)/vmap(jvp({token}))/cos;{token}/sin")
    assert [scope.ids for scope in found] == [(name, "other")] * 2


def test_an_ordinary_name_is_spelt_as_it_is():
    assert scopes.encode(["/layer.0/q/MatMul", "add:3"]) == "onnx[/layer.0/q/MatMul|add:3]"


def test_what_would_cut_a_gpus_title_is_encoded_and_older_tokens_are_read():
    assert scopes.encode(["Add#3", "aten::add"]) == "onnx[Add%233|aten%3A%3Aadd]"
    assert scopes.decode("onnx[Add#3|aten::add]")[0].ids == ("Add#3", "aten::add")


def test_a_long_set_keeps_its_heaviest_op_and_a_key():
    aliases = "".join(f'["{"alias" * 20}{i}"] t{i + 1} = Identity(t{i})\n' for i in range(30))
    model = parse(f"""g (float[4,4] x) => (float[4,4] t30) {{
        ["{"early" * 20}"] a = Identity(x)  [product] t0 = MatMul(a, a)  {aliases} }}""")
    program = jaxgraph.load(model).compile()
    (scope,) = set(scopes.decode(program.hlo()))
    assert scope.ids[0] == "product"
    assert scope.key is not None
    assert program.kernels()[0].nodes == ("product",)


def test_nested_scopes_stay_within_the_limit_together():
    long = "n" * 700
    model = parse(f"""g (float[4] x, bool c) => (float[4] y) {{
        ["{long}1"] y = If(c) <then_branch = t () => (float[4] u) {{
            ["{long}2"] u = If(c) <then_branch = t () => (float[4] p) {{ ["{long}3"] p = Relu(x) }},
                                   else_branch = e () => (float[4] q) {{ q = Sin(x) }}> }},
            else_branch = e () => (float[4] v) {{ v = Cos(x) }}> }}""")
    program = jaxgraph.load(model).compile()
    assert max(map(len, re.findall(r'op_name="([^"]*)"', program.hlo()))) < 1024
    assert program.explain(f"{long}3").fate == "computed"


def test_the_persistent_cache_keeps_names_apart_and_still_dumps(tmp_path):
    script = f"""
        import os, jax, jaxgraph
        jax.config.update("jax_compilation_cache_dir", {str(tmp_path / "cache")!r})
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        from tests.provenance.test_names import chain
        for names in (["alpha", "beta"], ["gamma", "delta"], ["alpha", "beta"]):
            kernels = jaxgraph.load(chain(names)).compile().kernels()
            assert {{id for k in kernels for id in k.nodes if id not in k.inferred}} == set(names)
        assert len(os.listdir({str(tmp_path / "cache")!r})) == 2
        for folder in ("first", "second"):
            folder = os.path.join({str(tmp_path)!r}, folder)
            jaxgraph.load(chain(names)).compile(dump_to=folder)
            assert any("after_optimizations" in name for name in os.listdir(folder))
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)
