import pytest


def pytest_itemcollected(item):
    """MiniLM is small and needs no export, so CI runs the tests that take it by `name`."""
    name = item.callspec.params.get("name") if hasattr(item, "callspec") else None
    if name in ("minilm", "minilm-quantized"):
        item.add_marker(pytest.mark.minilm)
