"""The engines' own config files: `E=8,N=3584,device_name=...json`, token count to config."""

import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path

from moe_autotune import log
from moe_autotune.errors import describe
from moe_autotune.families import triton
from moe_autotune.quantization import w8a8
from moe_autotune.records import Candidate, Config, Knob
from moe_autotune.search.prior import Example

_NAME = re.compile(
    r"E=(?P<experts>[1-9]\d*),N=(?P<width>[1-9]\d*),device_name=(?P<device>[^,]*)"
    r"(?:,dtype=(?P<dtype>[^,]+))?(?P<rest>,.*)?"
)


def read_folder(folder: Path) -> Iterator[Example]:
    """Every entry of every file. They are only hints, so what cannot be read is passed over."""
    for path in sorted(folder.glob("E=*.json")):
        name = _NAME.fullmatch(path.stem)
        if name is None or path.stem.endswith("_down"):
            continue
        try:
            yield from _read(path, name)
        except (OSError, ValueError) as error:
            log.warn_once(f"not using {path} as a source of candidates: {describe(error)}")


def _read(path: Path, name: re.Match[str]) -> Iterator[Example]:
    table = json.loads(path.read_bytes())
    if not isinstance(table, dict):
        raise ValueError("it does not map token counts to configs")
    quantization = _quantization(name["dtype"] or "", "block_shape" in (name["rest"] or ""))
    for tokens, knobs in table.items():
        if tokens.isdecimal() and int(tokens) and isinstance(knobs, dict):
            items = tuple(item for item in knobs.items() if isinstance(item[1], int | str))
            yield Example(
                name["device"],
                quantization,
                int(name["experts"]),
                int(name["width"]),
                int(tokens),
                _candidate(items),
            )


@functools.lru_cache(maxsize=4096)  # thousands of entries share a few hundred configs
def _candidate(knobs: tuple[tuple[str, Knob], ...]) -> Candidate:
    config = Config(dict(knobs))
    return Candidate(triton.NAME, config, config)


def _quantization(dtype: str, blocks: bool) -> str:
    if dtype in ("", "bf16", "bfloat16", "float16"):
        return ""
    if dtype in ("fp8_w8a8", "float8"):
        return w8a8("fp8", blocks)
    if dtype == "int8_w8a8":
        return w8a8("int8", blocks)
    return {"int8_w8a16": "int8_wo", "int4_w4a16": "int4_wo"}.get(dtype, dtype)
