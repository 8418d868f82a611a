"""Tests that run on a GPU. `JAXGRAPH_TEST_TARGET=cpu` checks the tests themselves without one."""

import os

import jax
import pytest


@pytest.fixture(scope="session")
def target():
    if name := os.environ.get("JAXGRAPH_TEST_TARGET"):
        return name
    if jax.default_backend() == "cpu":
        pytest.skip("needs a GPU, and a run of its own: make test-gpu")
    return "gpu"
