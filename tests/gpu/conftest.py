"""These tests need a real GPU. On the dry device they are rehearsed up to their assertions."""

import pytest

import gpu_layers
from tests import ENGINE_NAME


def pytest_configure():
    if gpu_layers.find_device() is gpu_layers.Device.INTERPRETER:
        raise pytest.UsageError("tests/gpu needs a GPU, and torch finds none")
    gpu_layers.enter(ENGINE_NAME)


@pytest.fixture
def end_of_rehearsal():
    """A function to call before asserting anything that only a GPU can make true."""

    def end():
        if gpu_layers.find_device() is gpu_layers.Device.DRY:
            pytest.skip("rehearsed up to its assertions, which need a device that computes")

    return end
