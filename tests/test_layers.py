"""What import-linter cannot hold: private members, and the parts of JAX that may be renamed."""

import ast
import re
from pathlib import Path

import pytest

import jaxgraph
from jaxgraph.cli import demo_network

ROOT = Path(__file__).parents[1]


def trees(*folders):
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    return [(path.name, ast.parse(path.read_text("utf-8"))) for path in paths]


@pytest.mark.parametrize("folder", ["debug", "views", "cli"])
def test_the_tools_read_no_private_member_of_a_model_or_a_program(folder):
    model = jaxgraph.load(demo_network.build())
    members = {name for each in (model, model.compile()) for name in vars(each)}
    reads = [
        (name, node.attr)
        for name, tree in trees(f"jaxgraph/{folder}")
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self"
    ]
    assert [read for read in reads if read[1] in members] == []


def test_no_module_imports_an_unstable_part_of_jax_as_it_loads():
    imports = [
        (name, ast.unparse(node))
        for name, tree in trees("jaxgraph", "converters", "rewrites")
        for node in tree.body
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    unstable = re.compile(r"jax(\.| import .*)(_src|experimental|extend)")
    assert [each for each in imports if unstable.search(each[1])] == []
