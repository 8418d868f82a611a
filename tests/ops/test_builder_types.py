"""What mypy sees of the builder's methods. `tests/test_docs.py` holds the stub to the ops."""

import ast
import inspect
from pathlib import Path

import pytest

from jaxgraph import ops
from jaxgraph.ops.registry import OPS

STUB = Path(ops.__file__).with_name("methods.pyi")


def declared():
    """Each method's name, with its parameters."""
    methods = {}
    for item in ast.parse(STUB.read_text("utf-8")).body[-1].body:
        if isinstance(item, ast.FunctionDef):
            methods[item.name] = item.args
        else:
            methods |= {target.id: methods[item.value.id] for target in item.targets}
    return methods


def test_each_method_is_an_op_with_its_attributes():
    for name, arguments in declared().items():
        definition = OPS[name.rstrip("_")]
        parameters = inspect.signature(definition.lower).parameters.values()
        wanted = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY} | {"like"}
        if definition.random:
            wanted = wanted - {"key"} | {"stream", "seeded"}
        assert {each.arg for each in arguments.kwonlyargs} == wanted, name


@pytest.mark.parametrize(("name", "count"), [("not_", 1), ("and_", 2), ("where", 3), ("iota", 0)])
def test_a_method_has_its_number_of_operands(name, count):
    assert len(declared()[name].posonlyargs) == 1 + count
