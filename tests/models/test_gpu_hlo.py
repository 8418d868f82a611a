"""What the H100's HLO must and must not hold, on the real models."""

import pytest

import jaxgraph
from benchmarks import zoo
from tests.gpu_hlo import between_convolutions, library_calls, moved_weights, needs_cudnn
from tests.provenance.audit import faults

pytestmark = [pytest.mark.models, pytest.mark.gpu_compiler]

NODE_FOR_NODE = {"resnet50": 75, "bert": 137}  # kernels in float32 at batch 1
FUSED = [pytest.param(name, marks=needs_cudnn) for name in ("bfloat16", "float16")]


def checked(name, precision):
    model = jaxgraph.load(zoo.path(name))
    program = model.compile(zoo.inputs(name), target="h100", precision=precision)
    assert moved_weights(program.hlo()) == {}
    assert faults(program) == []
    return program


@pytest.mark.parametrize("precision", [None, "bfloat16", "float16"])
def test_resnet50(precision):
    program = checked("resnet50", precision)
    assert len(library_calls(program.hlo(), "convBiasActivation")) == 53
    assert not between_convolutions(program.hlo()) & {"transpose", "copy"}
    assert len(program.kernels()) < NODE_FOR_NODE["resnet50"]


@pytest.mark.parametrize("precision", [None, *FUSED])
def test_bert(precision):
    program = checked("bert", precision)
    assert len(library_calls(program.hlo(), "fmha")) == (12 if precision else 0)
    assert len(program.kernels()) < NODE_FOR_NODE["bert"]


@pytest.mark.parametrize("precision", [None, *FUSED])
def test_distilgpt2(precision):
    program = checked("distilgpt2", precision)
    assert len(library_calls(program.hlo(), "fmha")) == (6 if precision else 0)
