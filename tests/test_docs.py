"""The manual's examples run, and its generated pages are current."""

import re
import runpy
import shlex
import tomllib
from pathlib import Path

import onnx
import pytest

from jaxgraph import cli
from jaxgraph.cli import demo_network

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
GENERATED = runpy.run_path(str(ROOT / "docs" / "generate.py"))["PAGES"]


@pytest.mark.parametrize("name", GENERATED)
def test_a_generated_page_is_current(name):
    assert (ROOT / "docs" / name).read_text("utf-8") == GENERATED[name](), "run `make docs`"


def examples():
    for page in PAGES:
        blocks = re.findall(r"```(python|sh)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
        marks = [pytest.mark.gpu_compiler] if "h100" in str(blocks) else []
        if "demo.onnx" in str(blocks):
            yield pytest.param(blocks, id=page.name, marks=marks)


@pytest.mark.parametrize("blocks", list(examples()))
def test_the_examples_run(blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(demo_network.build(), "demo.onnx")
    names = {}
    for language, text in blocks:
        if language == "python":
            exec(text, names)
        for line in re.findall(r"^jaxgraph (.*)", text, re.MULTILINE):
            with pytest.raises(SystemExit) as exit:
                cli.main(shlex.split(line, comments=True))
            assert not exit.value.code, line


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
