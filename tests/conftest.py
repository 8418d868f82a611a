import importlib.util
import os

import pytest

pytest.register_assert_rewrite("tests.support")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu_compiler") and not importlib.util.find_spec(
        "jax_cuda13_plugin"
    ):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the cuda-compile extra")
