import gzip
import re

import jax
import jax.numpy as jnp
import pytest

import jaxgraph
from jaxgraph.provenance.hlo import parser
from tests.provenance.networks import TARGETS, compiled, demo, looping, residual, transformer
from tests.support import floats, parse

MARK = "  // onnx: "

GEMM_WITH_EPILOGUE = """HloModule jit_onnx_x, is_scheduled=true
ENTRY %main (p0: f32[8,8], p1: f32[8,8], p2: f32[8]) -> f32[8,8] {
  %b = f32[8]{0} parameter(0)
  %w = f32[8,8]{1,0} parameter(1)
  %x = f32[8,8]{1,0} parameter(2)
  %gemm = (f32[8,8]{1,0}, s8[4]{0}) custom-call(%x, %w, %b), \
custom_call_target="__cublas$lt$matmul", metadata={op_name="jit(f)/onnx[dot]/dot_general"}, \
backend_config={"gemm_backend_config":{"alpha_real":1,"epilogue":"EPILOGUE"}}
  %result = f32[8,8]{1,0} get-tuple-element(%gemm), index=0
  ROOT %rest = f32[8,8]{1,0} REST
}
"""


def comments(text):
    """Each line's ONNX comment, by the name of its instruction or operation."""
    lines = (line.partition(MARK) for line in text.splitlines() if MARK in line)
    return {code.removeprefix("  ROOT").split()[0].lstrip("%"): names for code, _, names in lines}


def without_comments(text):
    return re.sub(f"{MARK}[^\r\n]*", "", text)


@pytest.mark.parametrize("target", TARGETS)
def test_with_the_map_each_kernel_has_the_nodes_of_the_map(target):
    program = compiled(transformer, target)
    annotated = jaxgraph.annotate(program.hlo(), program.source_map())
    assert without_comments(annotated) == program.hlo()
    found = comments(annotated)
    for kernel in program.kernels():
        assert found[kernel.name].replace(" (inferred)", "").split(", ") == list(kernel.nodes)
        assert found[kernel.name].count("(inferred)") == len(kernel.inferred)
    assert jaxgraph.annotate(annotated, program.source_map()) == annotated


@pytest.mark.gpu_compiler
def test_the_map_adds_what_the_scopes_alone_lack():
    program = compiled(residual, "h100", False)
    alone = " ".join(comments(jaxgraph.annotate(program.hlo())).values())
    assert "conv1" in alone
    assert "relu1" not in alone
    assert "relu1 (inferred)" in jaxgraph.annotate(program.hlo(), program.source_map())


@pytest.mark.parametrize(
    ("epilogue", "rest", "in_call", "in_rest"),
    [
        ("BIAS_RELU", "sine(%result)", ["dot", "bias", "relu"], "sin"),
        ("BIAS", "maximum(%result, %result)", ["dot", "bias"], "relu"),
    ],
)
def test_a_cublas_epilogue_says_what_it_swallowed(epilogue, rest, in_call, in_rest):
    model = parse(
        """g (float[8,8] x) => (float[8,8] y) {
          [dot] a = MatMul(x, w)  [bias] c = Add(a, b)  [relu] d = Relu(c)  [sin] y = Sin(d) }""",
        w=floats(8, 8),
        b=floats(8),
    )
    source_map = jaxgraph.load(model).compile(optimize=False).source_map()
    text = GEMM_WITH_EPILOGUE.replace("EPILOGUE", epilogue).replace("REST", rest)
    text = text.replace("jit_onnx_x, is_scheduled=true", source_map._stages[0].module)
    found = comments(jaxgraph.annotate(text, source_map).replace(" (inferred)", ""))
    assert found["gemm"].split(", ") == in_call
    assert found["rest"].startswith(in_rest)


def test_stablehlo_has_a_name_on_each_operation_regions_too():
    text = compiled(looping).stablehlo()
    annotated = jaxgraph.annotate(text)
    assert without_comments(annotated) == text
    for operation, id in {"while": "loop", "dot_general": "step", "case": "choice"}.items():
        (line,) = [line for line in annotated.splitlines() if f"stablehlo.{operation}" in line]
        assert line.endswith(MARK + id)


@pytest.mark.parametrize("target", TARGETS)
def test_a_dump_folder(target, tmp_path):
    model, feed = residual()
    options = {"target": target, "optimize": False, "dump_to": tmp_path, "dump_passes": True}
    jaxgraph.load(model).compile(feed, **options)
    before = {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
    # XLA's autotuner dumps modules of its own beside the model's.
    annotated = {k: text for k, text in jaxgraph.annotate(tmp_path).items() if "jit_onnx" in k}
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
    assert len(annotated) > 10
    assert all("relu1" in " ".join(comments(text).values()) for text in annotated.values())

    lost = "relu1" if target == "h100" else "flat"
    (final,) = [text for name, text in annotated.items() if "after_optimizations" in name]
    culprit = re.search(rf"the pass (\S+) dropped the names of .*\b{lost}\b", final)[1]
    steps = [path for path in sorted(before) if re.search(r"jit_onnx\w+\.\d{4}\.", path.name)]
    raw = [(path.name, before[path].decode()) for path in steps]
    last = max(i for i, (_, text) in enumerate(raw) if f"onnx[{lost}]" in text)
    assert f".after_{culprit}." in raw[last + 1][0]

    # The module as XLA got it serves in the map's place.
    (tmp_path / "source_map.json").unlink()
    assert "relu1" in " ".join(comments(jaxgraph.annotate(tmp_path)[raw[-1][0]]).values())


def test_a_file_as_other_tools_leave_it(tmp_path):
    text = compiled(demo).hlo()
    expected = comments(jaxgraph.annotate(text))
    variants = {
        "windows.txt": text.replace("\n", "\r\n").encode("utf-8-sig"),
        "powershell.txt": text.encode("utf-16"),
        "packed.txt.gz": gzip.compress(text.encode()),
    }
    for name, data in variants.items():
        (tmp_path / name).write_bytes(data)
        assert comments(jaxgraph.annotate(str(tmp_path / name))) == expected


@pytest.mark.parametrize("has_map", [False, True])
def test_the_model_as_one_part_of_the_users_own_program(has_map):
    model, feed = demo()
    fn, params = jaxgraph.load(model).to_jax()

    def loss(params, image):
        return jnp.cos(fn(params, {"image": image})["logits"]).sum()

    step = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))
    text = step.lower(params, jnp.stack([feed["image"]] * 2)).compile().as_text()
    annotated = jaxgraph.annotate(text, compiled(demo).source_map() if has_map else None)
    backward = [line for line in annotated.splitlines() if "transpose(jvp(onnx[mlp/MatMul" in line]
    assert backward
    assert all("mlp/MatMul" in line.partition(MARK)[2] for line in backward if " dot(" in line)
    own = [line for line in annotated.splitlines() if " sine(" in line]
    assert own
    assert not any(MARK in line for line in own)


def test_a_map_that_does_not_belong_warns():
    with pytest.warns(UserWarning, match="do not belong together"):
        jaxgraph.annotate(compiled(demo).hlo(), compiled(residual).source_map())
    model = jaxgraph.load(parse("g (float[N] x) => (float[N] y) { [sin] y = Sin(x) }"))
    small, large = (model.compile(dims={"N": size}) for size in (2, 3))
    with pytest.warns(UserWarning, match="different input shapes"):
        jaxgraph.annotate(small.hlo(), large.source_map())


def test_unknown_syntax_is_passed_over():
    (module,) = parser.read(
        "HloModule m, novel={a={}}\nNewTable\n1 {x=2}\n\nENTRY main {\n  ??? noise\n"
        "  a = f32[2]{0:T(8,128)} parameter(0), novel=<(>\n"
        '  ROOT b = (f32[2], s8[<=3]) brand-new(f32[2]{0:T(8)} a), metadata={op_name="k\\"s"}\n}\n'
    )
    a, b = module.entry.instructions.values()
    assert (b.opcode, b.operands, b.op_name) == ("brand-new", [a], 'k\\"s')
    assert [array.nbytes for array in b.arrays] == [8, 3]


@pytest.mark.parametrize("filler", ["(", '"', "a", " a", "{", 'op_name="\\', "onnx[", "f32[1,"])
def test_a_hostile_line_of_a_megabyte_is_read(filler):
    line = f'  ROOT a = f32[] add({filler * 10**5}), metadata={{op_name="onnx[n]/{filler * 10**5}'
    (module,) = parser.read(f"HloModule m\nENTRY e {{\n{line}\n}}\n")
    assert list(module.entry.instructions) == ["a"]


def test_bad_text_is_refused(tmp_path):
    program = compiled(looping)
    for text in (program.hlo(), program.stablehlo()):
        for share in (0.3, 0.6, 0.97):
            with pytest.raises(jaxgraph.Error, match="cut off"):
                jaxgraph.annotate(text[: int(len(text) * share)])
    for text in ("", "Dear reader,\nx = f(y)\n", "no-such-file.txt"):
        with pytest.raises(jaxgraph.Error, match="not HLO"):
            jaxgraph.annotate(text)
    with pytest.raises(jaxgraph.Error, match="holds no HLO"):
        jaxgraph.annotate(tmp_path)
    with pytest.raises(jaxgraph.Error, match="recursive"):
        jaxgraph.annotate("HloModule m\nENTRY e {\n ROOT a = f32[] call(), to_apply=e\n}\n")
