"""Run these on the dry device: python -m tests.dry pytest tests/dry"""

import ctypes

import pytest

from tests.dry import build


def pytest_configure():
    if not build.is_dry(ctypes.CDLL(None)):
        raise pytest.UsageError("run these tests as `python -m tests.dry pytest tests/dry`")
