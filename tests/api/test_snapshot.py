from tests.api import surface


def test_nothing_public_is_gone_or_changed():
    current = surface.current()
    assert sorted(x for x in surface.stored() - current if not surface.is_relaxed(x, current)) == []


def test_nothing_became_public_by_accident():
    new = sorted(surface.current() - surface.stored())
    assert new == [], "give these an underscore, or run `python -m tests.api.surface`"
