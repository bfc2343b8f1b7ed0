import os

import pytest
from hypothesis import settings

from moe_autotune import log
from tests import ENGINE_NAME

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")

for name in [
    name
    for name in os.environ
    if name.startswith(("MOE_AUTOTUNE", "VLLM_PLUGINS", "SGLANG_PLUGINS"))
]:
    del os.environ[name]


def pytest_collection_modifyitems(config, items):
    """A test of what only one engine has is marked with its name, and is not run for the other."""
    others = [
        item
        for item in items
        if (m := item.get_closest_marker("only")) and m.args != (ENGINE_NAME,)
    ]
    config.hook.pytest_deselected(items=others)
    items[:] = [item for item in items if item not in others]


@pytest.fixture(autouse=True)
def _forget_warnings():
    log.warn_once.cache_clear()
