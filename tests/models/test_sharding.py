import pytest

from tests.sharding.processes import pytest_on_four_devices


@pytest.mark.models
@pytest.mark.minilm
def test_minilm_on_four_devices():
    pytest_on_four_devices("minilm.py")
