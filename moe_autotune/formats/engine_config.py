"""The engines' own config files: `E=8,N=3584,device_name=...json`, token count to config."""

import itertools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_autotune.errors import InputError
from moe_autotune.formats.text import parse_json, place_of, quoted, read_nested
from moe_autotune.quantization import w8a8
from moe_autotune.records import Knob

_COPY_MARK = r"[ _-]*\(\d+\)|[ _-]+copy(?: ?\d+)?| \([^(),=]+\)| - [^,=]+?"
"""What a browser or a file manager adds to the name of a second file, such as ` (1)`."""
NAME = re.compile(
    r"(?:Copy of )?"
    r"E=(?P<experts>[1-9]\d{0,8}),N=(?P<width>[1-9]\d{0,8}),device_name=(?P<device>[^,]*?)"
    r"(?:,dtype=(?P<dtype>[\w.]+?))?(?P<rest>,(?!dtype=).*?)??(?P<down>_down)?"
    # After a word that holds no space, anything that follows a space is such a mark too.
    rf"(?P<copy>(?:{_COPY_MARK}){{1,3}}|(?(dtype) [^,=\]]+|(?(down) [^,=]+|(?!)))|)\.json",
    re.IGNORECASE,
)
_LIGHTLLM_NAME = re.compile(r"expert_num=\d+|topk_num=\d+")
_LIGHTLLM_KNOB = "NEED_TRANS"
_OTHER_KERNELS = {
    r"(?<![a-z\d,])N=\d+,K=\d+,.*dtype=int8": "the dense int8 GEMM",
    r"(?<![a-z\d,])N=\d+,K=\d+,.*fp8": "the dense fp8 GEMM",
    r"(?<![a-z\d,])N=\d+,K=\d+,": "a dense GEMM",
    r"headdim=\d+,dstate=\d+": "a Mamba layer's kernel",
    r"lora.*(shrink|expand)|_(shrink|expand)(_true|_false)?\.json": "a LoRA kernel",
    r"^(?!.*\bE=\d+,N=\d).*=.*,device_name=": "another kernel",
}
"""By a pattern of their names, what the engines' other files of configs by token count tune."""
_WHOLE = re.compile(r"\s*(-?\d{1,9})(\.0*)?\s*", re.ASCII)
_TEXT_KNOB = "grf_mode"
_WHOLE_KNOBS = re.compile(r"BLOCK_SIZE_[MNK]|GROUP_SIZE_M|num_warps|num_stages")
TOKENS = re.compile(r"\s*[1-9]\d{0,8}\s*", re.ASCII)


@dataclass(frozen=True)
class ConfigFile:
    """The contents of one config file: a config for each of some token counts."""

    configs: dict[int, dict[str, Knob]]
    triton_version: str = ""
    """The Triton version that the file was tuned on, which vLLM notes in its files."""

    def at(self, tokens: int) -> dict[str, Knob]:
        """Returns the config of the nearest token count, which is how the engines choose."""
        return self.configs[min(self.configs, key=lambda key: abs(key - tokens))]

    def to_bytes(self) -> bytes:
        note = {"triton_version": self.triton_version} if self.triton_version else {}
        # The order is kept, because of two keys that are equally near, the engines take the first.
        entries = {str(tokens): knobs for tokens, knobs in self.configs.items()}
        return f"{json.dumps(note | entries, indent=4)}\n".encode()


def is_config_file(path: Path, content: Mapping[str, Any]) -> bool:
    return bool(NAME.fullmatch(path.name)) or any(map(TOKENS.fullmatch, content))


def why_another_kernels(path: Path) -> InputError | None:
    """Returns the refusal of a file that is named as an engine's for another of its kernels."""
    if path.suffix.lower() != ".json" or NAME.fullmatch(path.name):
        return None
    for pattern, kernel in _OTHER_KERNELS.items():
        if re.search(pattern, path.name, re.IGNORECASE):
            return InputError(f"{path} is for {kernel}, and its configs do not fit a MoE layer")
    return None


def parse_config_file(path: Path, text: str, content: Mapping[str, Any]) -> ConfigFile:
    _refuse_other_kernels(path, content)
    configs = {}
    for key, knobs in content.items():
        if key == "triton_version":
            continue
        if not TOKENS.fullmatch(key):
            raise InputError(f"{place_of(path, text, key)}: {quoted(key)} is not a token count")
        try:
            configs[int(key)] = _knobs(knobs)
        except ValueError as error:
            raise InputError(f"{place_of(path, text, key)}: {error}") from None
    if not configs:
        raise InputError(f"{path} holds no config")
    return ConfigFile(configs, str(content.get("triton_version", "")))


def read_config_file(path: Path) -> ConfigFile:
    text = read_nested(path)
    return parse_config_file(path, text, parse_json(path, text))


def twins(path: Path, name: re.Match[str]) -> tuple[Path, Path]:
    """Returns the files for the up and the down GEMM, of which `path` is one.

    The other is taken with the same mark of a copy if there is such a file, and else without.
    """
    layer = path.name[: name.start("down" if name["down"] else "copy")]
    layer += "" if name["down"] else "_down"
    marked, plain = (path.with_name(f"{layer}{mark}{path.suffix}") for mark in (name["copy"], ""))
    other = marked if marked.exists() else plain
    return (other, path) if name["down"] else (path, other)


def _refuse_other_kernels(path: Path, content: Mapping[str, Any]) -> None:
    configs = [config for config in content.values() if isinstance(config, dict)]
    if _LIGHTLLM_NAME.search(path.name) or any(_LIGHTLLM_KNOB in config for config in configs):
        raise InputError(
            f"{path} is LightLLM's, for another kernel than the engines' here, "
            "and its keys need not be token counts"
        )
    sections = (n for config in configs for n, knobs in config.items() if isinstance(knobs, dict))
    if names := list(dict.fromkeys(sections)):
        raise InputError(
            f"{path} has a section for each GEMM ({quoted(', '.join(names))}), so it is for "
            "another kernel; the one that is tuned here reads one config a count"
        )
    knobs = {knob.upper() for knob in itertools.chain(*configs)}
    if knobs and not (NAME.fullmatch(path.name) or knobs & {"BLOCK_SIZE_M", "GROUP_SIZE_M"}):
        raise InputError(f"{path} is another kernel's file, as its configs have no BLOCK_SIZE_M")


def _knobs(config: object) -> dict[str, Knob]:
    if not isinstance(config, dict):
        raise ValueError(f"{quoted(config)} is not a config")
    knobs: dict[str, Knob] = {}
    for name, value in config.items():
        # A whole number may also be written as "16" or 16.0.
        if whole := _WHOLE.fullmatch(str(value)):
            knobs[name] = value if name == _TEXT_KNOB else int(whole[1])
        elif isinstance(value, bool | str) and not _WHOLE_KNOBS.fullmatch(name):
            knobs[name] = value
        else:
            raise ValueError(f"{quoted(value)} is not a whole number, as {quoted(name)} must be")
    return knobs


def layer_of(name: re.Match[str]) -> tuple[str, str, int, int]:
    """Returns what a file's name says: device, kind of weights, and a rank's experts and width."""
    blocks = "block_shape" in (name["rest"] or "").lower()
    quantization = _quantization((name["dtype"] or "").lower(), blocks)
    return name["device"], quantization, int(name["experts"]), int(name["width"])


def _quantization(dtype: str, blocks: bool) -> str:
    if dtype in ("", "bf16", "bfloat16", "float16"):
        return ""
    if dtype in ("fp8_w8a8", "float8"):
        return w8a8("fp8", blocks)
    if dtype == "int8_w8a8":
        return w8a8("int8", blocks)
    return {"int8_w8a16": "int8_wo", "int4_w4a16": "int4_wo"}.get(dtype, dtype)
