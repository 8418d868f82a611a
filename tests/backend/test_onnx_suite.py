"""ONNX's own node, simple and light model tests, through ONNX's own runner."""

import os
import tomllib
import warnings
from pathlib import Path

import onnx.backend.test
import pytest

import jaxgraph
import jaxgraph.backend
from docs.generate import PINS
from tests.buckets.support import dimensions_of, poisoned, with_open_dimensions

EXCEPTIONS = tomllib.loads(Path(__file__).with_name("exceptions.toml").read_text())
ON_HOST, FAILING, EITHER_WAY = (
    {name: reason for reason, names in EXCEPTIONS[table].items() for name in names}
    for table in ("on_host", "failing", "either_way")
)
FAILING |= EITHER_WAY

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # generating the cases overflows on purpose
    SUITES = onnx.backend.test.BackendTest(jaxgraph.backend).test_cases
CASES = {
    name.removeprefix("test_").removesuffix("_cpu"): getattr(suite, name)
    for suite in SUITES.values()
    for name in vars(suite)
    if name.endswith("_cpu")
}
NODE_TESTS = [
    name for name in CASES if hasattr(SUITES["OnnxBackendNodeModelTest"], f"test_{name}_cpu")
]

# A function's expansion repeats the ops of the other tests, so only the long mode opens those.
IS_LONG = "JAXGRAPH_EXAMPLES" in os.environ
OPENED = sorted(x for x in NODE_TESTS if x not in FAILING and (IS_LONG or "expanded" not in x))


def expectation(name):
    marks = (
        [pytest.mark.xfail(reason=FAILING[name], strict=name not in EITHER_WAY)]
        if name in FAILING
        else []
    )
    return pytest.param(name, marks=[*marks, *[pytest.mark.node_test] * (name in NODE_TESTS)])


@pytest.mark.parametrize("name", [expectation(name) for name in sorted(CASES)])
def test_backend(name, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ONNX_MODELS", str(tmp_path_factory.getbasetemp()))
    if name in ON_HOST:
        with pytest.warns(jaxgraph.PerformanceWarning, match="onnx.reference"):
            CASES[name](None)
    else:
        CASES[name](None, strict=True)


@pytest.mark.opened
@pytest.mark.filterwarnings("ignore::jaxgraph.PerformanceWarning")
@pytest.mark.parametrize("name", OPENED)
def test_with_open_dimensions(name, monkeypatch):
    """And the manual lists the op, if it pins an axis of its first input."""
    prepare, runs = jaxgraph.backend.prepare, []

    def prepare_open(model, device, **options):
        opened, buckets = with_open_dimensions(model)
        runs.append((model, prepare(opened, device, buckets=buckets, **options)))
        return runs[-1][1]

    monkeypatch.setattr(jaxgraph.backend, "prepare", prepare_open)
    with poisoned():
        CASES[name](None, strict=name not in ON_HOST)
    ((model, prepared),) = runs
    pins = [x for x in dimensions_of(prepared._model) if x.reason and x.name.startswith("0.")]
    node, *others = model.graph.node
    if pins and not others and node.input[0] == model.graph.input[0].name:
        assert node.op_type in PINS or all("the size" in x.reason for x in pins), pins


def test_the_exceptions_exist_and_are_few():
    assert {*ON_HOST, *FAILING} <= {*CASES}
    failing, on_host = (sum(name in table for name in NODE_TESTS) for table in (FAILING, ON_HOST))
    assert failing <= 0.025 * len(NODE_TESTS)
    assert failing + on_host <= 0.06 * len(NODE_TESTS)
