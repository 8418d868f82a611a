"""The tested versions, and what a pair of packages that cannot work says."""

import runpy
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import jaxgraph
from tests.support import floats, parse

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIREMENTS = [
    Requirement(text)
    for group in (PROJECT["dependencies"], *PROJECT["optional-dependencies"].values())
    for text in group
    if not text.startswith("jaxgraph")
]


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
def test_the_constraints_pin_every_requirement_to_a_version_that_it_allows(python):
    pins = {}
    for line in (ROOT / "constraints.txt").read_text().splitlines():
        if not line.startswith("#"):
            pin = Requirement(line)  # refuses an option of pip's, such as an index
            (exact,) = pin.specifier  # and a URL has none
            if not pin.marker or pin.marker.evaluate({"python_version": python}):
                assert pins.setdefault(pin.name, exact.version) == exact.version
    for each in REQUIREMENTS:
        assert pins[canonicalize_name(each.name)] in each.specifier, "run `make constraints`"


def test_ci_tests_every_floor():
    floors = {
        f"{each.name}=={bound.version}"
        for each in REQUIREMENTS
        for bound in each.specifier
        if bound.operator == ">="
    }
    lines = runpy.run_path(str(ROOT / ".ci" / "versions.py"))["floors"]()
    names = {floor.partition("==")[0] for floor in floors}
    assert {line for line in lines if line.partition("==")[0] in names} == floors


@pytest.mark.parametrize("error", ["ImportError", "AttributeError", "ValueError"])
@pytest.mark.parametrize(
    ("module", "built_on", "use"),
    [
        ("flax.nnx", "jax", lambda model: model.to_flax()),
        ("pandas", "numpy", lambda model: model.compile().kernels().to_pandas()),
        ("onnxruntime", "numpy", lambda m: m.verify({"x": floats(2)}, reference="onnxruntime")),
    ],
)
def test_a_pair_that_cannot_work_is_named(module, built_on, use, error, monkeypatch, tmp_path):
    package, _, part = module.partition(".")
    (tmp_path / package).mkdir()
    (tmp_path / package / "__init__.py").touch()
    (tmp_path / package / f"{part or '__init__'}.py").write_text(f"raise {error}('it moved')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in {package, module, "jaxgraph.interop.flax_module"}:
        monkeypatch.setitem(sys.modules, name, None)  # so that the stand-in is gone afterwards
        del sys.modules[name]
    with pytest.raises(jaxgraph.Error) as caught:
        use(jaxgraph.load(parse("g (float[2] x) => (float[2] y) { y = Relu(x) }")))
    pair = (f"{name} {version(name)}" for name in (package, built_on))
    for words in (*pair, "it moved", "pip install -c constraints.txt"):
        assert words in str(caught.value)
