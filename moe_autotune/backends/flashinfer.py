"""Drives FlashInfer's own tuner, which chooses a tactic for each op and bucket of token counts."""

import importlib.util
import json
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from moe_autotune import log

_TUNER = "flashinfer.autotuner"


def is_in_use() -> bool:
    """Whether the engine has imported the tuner, which every FlashInfer MoE backend does."""
    return _TUNER in sys.modules


def is_backend(kernel_source: str) -> bool:
    """Whether this is the name of one of FlashInfer's backends, in either engine."""
    return any(word in kernel_source.replace("_", "") for word in ("flashinfer", "trtllm"))


def warn_of_long_build() -> None:
    if not importlib.util.find_spec("flashinfer_jit_cache"):
        log.warn_once(
            "FlashInfer builds its kernels on first use, and those of CUTLASS can take over an "
            "hour; the package flashinfer-jit-cache has them ready"
        )


def buckets_up_to(tokens: int) -> Sequence[int]:
    """Returns the token counts at which FlashInfer tunes. A step uses the next one up."""
    module = importlib.import_module("flashinfer.fused_moe.utils")
    return sorted(module.get_hybrid_num_tokens_buckets(tokens))


def tune_bucket(tokens: int, run: Callable[[], object]) -> None:
    """Tune the ops that `run` calls with this many tokens, unless the tuner already has tactics."""
    with _module().autotune(True, tuning_buckets=(tokens,)):
        run()


def has_tactics() -> bool:
    tuner = _tuner()
    return bool(tuner.profiling_cache or tuner._file_configs or _in_managed_store())


def snapshot() -> dict[str, Any]:
    """Returns all that the tuner knows, in the form of its JSON file."""
    with tempfile.TemporaryDirectory(prefix="moe-autotune-") as folder:
        path = Path(folder, "tactics.json")
        _tuner().save_configs(str(path))
        return _in_managed_store() | dict(json.loads(path.read_text()))


def load(file: bytes) -> bool:
    """Give the tuner a file's tactics. Returns False if it refuses them."""
    with tempfile.NamedTemporaryFile(prefix="moe-autotune-", suffix=".json") as copy:
        Path(copy.name).write_bytes(file)
        return _tuner().load_configs(copy.name) is not False


def unload(file: bytes) -> None:
    """Take back what `load` has given. Those ops then run FlashInfer's fallback tactic."""
    for key in json.loads(file):
        _tuner()._file_configs.pop(key, None)


def _in_managed_store() -> dict[str, Any]:
    """Returns the managed store's tactics. Both engines use it, and `save_configs` omits it."""
    entries: dict[str, Any] = {}
    for (*_, key), record in getattr(_tuner(), "_managed_decoded", {}).items():
        entry = entries[str(key)] = [record[0], _module()._tactic_to_json(record[1])]
        if policy := getattr(record, "profiling_policy", None):
            entry.append(list(policy))
            if candidates := getattr(record, "candidate_keys", None):
                entry.append({"candidate_keys": candidates})
    return entries


def _module() -> Any:
    return importlib.import_module(_TUNER)


def _tuner() -> Any:
    return _module().AutoTuner.get()
