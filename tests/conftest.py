import importlib.util
import os
import shutil
from pathlib import Path

import jax
import pytest

from jaxgraph.converters.importing.importer import ConverterError
from jaxgraph.util import processor

pytest.register_assert_rewrite("tests.support")

# marker -> whether its tool is here, and how to get it
TOOLS = {
    "graphviz": (
        lambda: shutil.which("dot"),
        "needs Graphviz's `dot` on the PATH: apt install graphviz, or brew install graphviz",
    ),
    "browser": (
        lambda: shutil.which("chromium"),
        "needs `chromium` on the PATH: apt install chromium",
    ),
    "gpu_compiler": (
        lambda: importlib.util.find_spec("jax_cuda13_plugin"),
        'needs XLA\'s GPU compiler: pip install ".[cuda-compile]"',
    ),
}


def pytest_configure(config):
    """Pins all but a run of `tests/gpu` alone to the CPU: a GPU's TF32 misses our tolerances."""
    processor.host = processor.Processor  # so that the same rules fire on every machine
    paths = [Path(config.invocation_params.dir, x.partition("::")[0]) for x in config.args]
    on_gpu = Path(__file__).resolve().with_name("gpu")
    if not paths or not all(path.resolve().is_relative_to(on_gpu) for path in paths):
        os.environ["JAX_PLATFORMS"] = "cpu"  # for the processes that tests start
        jax.config.update("jax_platforms", "cpu")


def pytest_runtest_setup(item):
    for marker, (is_here, advice) in TOOLS.items():
        if item.get_closest_marker(marker) and not is_here():
            if os.environ.get("CI") == "true":
                pytest.fail(advice, pytrace=False)
            pytest.skip(advice)


@pytest.fixture(autouse=True)
def forbid_converter_errors(request, monkeypatch):
    """A converter's stray exception is an `Error` too, but must not pass for a refusal."""
    if not request.node.get_closest_marker("converter_bug"):
        monkeypatch.setattr(ConverterError, "__init__", lambda _, message: pytest.fail(message))
