import os

ENGINE_NAME = os.environ.get("TEST_ENGINE", "vllm")
"""What `tests/engine` and `tests/compiler` run against."""
