import pytest

from jaxgraph.compiler import repeats


@pytest.fixture
def small_layers(monkeypatch):
    """Each layer is a call, however little it does."""
    monkeypatch.setattr(repeats, "LEAST_WORK", 0)
    monkeypatch.setattr(repeats, "EXECUTABLE_COST", 4)
