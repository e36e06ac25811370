"""Compare results with recorded ones."""

import pytest


def leaves(value, path=""):
    """Each number and text in nested lists and mappings, under its path."""
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {path: value}
    return {place: leaf for key, inner in value.items() for place, leaf in leaves(inner, f"{path}/{key}").items()}


def assert_close(actual, recorded, absolute=1e-4):
    """The tolerance allows for other CPUs' rounding."""
    expected = leaves(recorded)
    for path, value in expected.items():
        if isinstance(value, float):
            expected[path] = pytest.approx(value, rel=1e-3, abs=absolute, nan_ok=True)
    assert leaves(actual) == expected
