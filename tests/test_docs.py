"""The manual's examples run, and its generated pages are current."""

import re
import runpy
import tomllib
from pathlib import Path

import pytest

from tests import manual
from tests.sharding import processes

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
GENERATED = runpy.run_path(str(ROOT / "docs" / "generate.py"))["PAGES"]


@pytest.mark.parametrize("name", GENERATED)
def test_a_generated_page_is_current(name):
    assert (ROOT / "docs" / name).read_text("utf-8") == GENERATED[name](), "run `make docs`"


def pages_with_examples():
    for page in PAGES:
        if examples := list(manual.examples(page.read_text("utf-8"))):
            marks = manual.marks(str(examples))
            yield pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", list(pages_with_examples()))
def test_the_examples_run(page, tmp_path):
    if devices := manual.devices(page.read_text("utf-8")):
        processes.finish(processes.start("-m", "tests.manual", page, tmp_path, devices=devices))
    else:
        manual.run(page, tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "```python\nassert False\n```",
        "```py\nassert False\n```",
        "- item\n\n  ```python\n  assert False\n  ```",
        "```python\n# Not run in CI:\nassert False\n```",
        "```sh\njaxgraph run absent.onnx\n```",
        "Try `jaxgraph run absent.onnx`.",
    ],
)
def test_no_wrong_example_slips_through(text, tmp_path):
    (page := tmp_path / "page.md").write_text(text)
    with pytest.raises(AssertionError):
        manual.run(page, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists()


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = set()
    for top, name in (("jaxgraph", ()), ("converters", ("jaxgraph",)), ("rewrites", ("jaxgraph",))):
        for file in (ROOT / top).rglob("__init__.py"):
            found.add(".".join((*name, *file.parent.relative_to(ROOT).parts)))
    assert set(listed) == found
