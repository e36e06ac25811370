"""Marks this folder's tests, and skips them in a process that cannot have the second device."""

from pathlib import Path

import pytest

from tests.second_device import library
from tests.second_device.device import second_device


@pytest.hookimpl(tryfirst=True)  # before `-m` selects by marker
def pytest_collection_modifyitems(items):
    obstacle = library.obstacle()
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.second_device)
            item.add_marker(pytest.mark.skipif(obstacle is not None, reason=str(obstacle)))


@pytest.fixture
def device():
    """The second device, for the whole test. Fixtures that a test names before this one run on the CPU."""
    with second_device() as present:
        yield present


def pytest_configure(config):
    config.addinivalue_line("markers", "second_device: runs on a CUDA device that the CPU computes")
