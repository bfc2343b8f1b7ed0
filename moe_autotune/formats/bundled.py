"""An installed engine's own config files. Finding and reading them does not import it."""

import functools
import importlib.util
import json
from collections.abc import Iterator
from pathlib import Path

from moe_autotune import log
from moe_autotune.errors import describe
from moe_autotune.families import triton_knobs
from moe_autotune.formats.engine_config import NAME, TOKENS, layer_of
from moe_autotune.records import Candidate, Config, Knob
from moe_autotune.search.prior import Example

_FOLDERS = {
    "vllm": "model_executor/layers/fused_moe/configs",
    "sglang": "srt/layers/moe/moe_runner/triton_utils/configs/triton_*",
}
ENGINES = tuple(_FOLDERS)


def config_folders(engine: str) -> list[Path]:
    spec = importlib.util.find_spec(engine)
    return sorted(Path(spec.origin).parent.glob(_FOLDERS[engine])) if spec and spec.origin else []


def read_folder(folder: Path) -> Iterator[Example]:
    """An engine's bundled files. They are only hints, so what cannot be read is passed over."""
    for path in sorted(folder.glob("E=*.json")):
        name = NAME.fullmatch(path.name)
        if name is None or name["down"]:
            continue
        try:
            table, layer = json.loads(path.read_bytes()), layer_of(name)
            if not isinstance(table, dict):
                raise ValueError("it does not map token counts to configs")
        except (OSError, ValueError) as error:
            log.warn_once(f"not using {path} as a source of candidates: {describe(error)}")
            continue
        for tokens, knobs in table.items():
            if TOKENS.fullmatch(tokens) and isinstance(knobs, dict):
                items = tuple(item for item in knobs.items() if isinstance(item[1], int | str))
                yield Example(*layer, int(tokens), _candidate(items))


@functools.lru_cache(maxsize=4096)  # thousands of entries share a few hundred configs
def _candidate(knobs: tuple[tuple[str, Knob], ...]) -> Candidate:
    config = Config(dict(knobs))
    return Candidate(triton_knobs.NAME, config, config)
