import pytest


def slow_but_for(quick, cases):
    """Cases for `parametrize`, of which `make test-quick` runs only the `quick` ones."""
    assert set(quick) <= set(cases)
    return [each if each in quick else pytest.param(each, marks=pytest.mark.slow) for each in cases]
