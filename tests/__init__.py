import os
from pathlib import Path

ROOT = Path(__file__).parents[1]
SAMPLES = ROOT.parent / "shared/data"
"""Other projects' files, which are not in this repository. Tests of them skip without it."""
ENGINE_NAME = os.environ.get("TEST_ENGINE", "vllm")
"""What `tests/engine` and `tests/compiler` run against."""
