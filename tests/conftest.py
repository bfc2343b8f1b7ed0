import os

import pytest
from hypothesis import settings

from moe_autotune import log

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith(("MOE_AUTOTUNE", "VLLM_PLUGINS"))]:
    del os.environ[name]


@pytest.fixture(autouse=True)
def _forget_warnings():
    log.warn_once.cache_clear()
