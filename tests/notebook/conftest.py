import pytest


@pytest.fixture
def pyplot():
    import matplotlib.pyplot as pyplot

    pyplot.switch_backend("agg")
    yield pyplot
    pyplot.close("all")
