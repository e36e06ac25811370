"""The pytest plugin that gives a process the second device. `-p tests.second_device.plugin` runs it before torch."""

from tests.second_device import library

if library.obstacle() is None:
    library.load()
