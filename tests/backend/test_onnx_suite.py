"""ONNX's own node, simple and light model tests, through ONNX's own runner."""

import tomllib
import warnings
from pathlib import Path

import onnx.backend.test
import pytest

import jaxgraph
import jaxgraph.backend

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


def expectation(name):
    marks = (
        [pytest.mark.xfail(reason=FAILING[name], strict=name not in EITHER_WAY)]
        if name in FAILING
        else []
    )
    return pytest.param(name, marks=marks)


@pytest.mark.parametrize("name", [expectation(name) for name in sorted(CASES)])
def test_backend(name, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ONNX_MODELS", str(tmp_path_factory.getbasetemp()))
    if name in ON_HOST:
        with pytest.warns(jaxgraph.PerformanceWarning, match="onnx.reference"):
            CASES[name](None)
    else:
        CASES[name](None, strict=True)


def test_the_exceptions_exist_and_are_few():
    assert {*ON_HOST, *FAILING} <= {*CASES}
    failing, on_host = (sum(name in table for name in NODE_TESTS) for table in (FAILING, ON_HOST))
    assert failing <= 0.025 * len(NODE_TESTS)
    assert failing + on_host <= 0.06 * len(NODE_TESTS)
