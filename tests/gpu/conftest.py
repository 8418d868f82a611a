"""Tests that run on a GPU. `JAXGRAPH_TEST_TARGET=cpu` checks the tests themselves without one."""

import os
from pathlib import Path

import jax
import pytest


def pytest_collection_modifyitems(items):
    """On the CPU the last case of each test is enough to check it."""
    if os.environ.get("JAXGRAPH_TEST_TARGET") == "cpu":
        here = Path(__file__).parent
        items[:] = {x.originalname if x.path.parent == here else x: x for x in items}.values()


@pytest.fixture(scope="session")
def target():
    if name := os.environ.get("JAXGRAPH_TEST_TARGET"):
        return name
    if jax.default_backend() == "cpu":
        pytest.skip("needs a GPU, and a run of its own: make test-gpu")
    return "gpu"
