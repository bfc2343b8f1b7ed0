"""The knobs of the Triton kernel, for any shape. Commands import this, so it avoids numpy."""

from collections.abc import Mapping

from moe_autotune.records import Candidate, Config, Knob

NAME = "triton"
BLOCK_M, BLOCK_N, BLOCK_K = "BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K"
GROUP_M, WARPS, STAGES, USE_TMA = "GROUP_SIZE_M", "num_warps", "num_stages", "USE_TMA"

REQUIRED: dict[str, tuple[Knob, ...]] = {
    BLOCK_M: (8, 16, 32, 64, 128, 256),
    BLOCK_N: (16, 32, 64, 128, 256),
    BLOCK_K: (32, 64, 128, 256),
    GROUP_M: (1, 2, 4, 8, 16, 32, 64, 128),
    WARPS: (1, 2, 4, 8, 16),
    STAGES: (1, 2, 3, 4, 5, 6, 7, 8),
}


def as_launched(knobs: Mapping[str, Knob], platform: str = "cuda") -> Config:
    """Returns an engine's config, with Triton's defaults for the knobs that it leaves out."""
    defaults = {WARPS: 4, STAGES: 3 if platform == "cuda" else 2}
    # vLLM's SPLIT_K is always 1, so it is no part of a config.
    return Config(defaults | {knob: value for knob, value in knobs.items() if knob != "SPLIT_K"})


def is_complete(config: Config) -> bool:
    """Whether the config has every knob that a launch needs, whatever the shape."""
    return not faults_of(config)


def faults_of(config: Config) -> list[str]:
    """Returns a clause for each knob that keeps the config from being complete."""
    values = {knob: config.get(knob, "missing") for knob in REQUIRED}
    return [f"{knob} is {v}" for knob, v in values.items() if type(v) is not int or v <= 0]


def label(candidate: Candidate) -> str:
    """Returns text such as `16x64x128 g1 w4 s3`: the M, N and K tile, group, warps and stages."""
    return " / ".join(_label(config) for config in dict.fromkeys((candidate.up, candidate.down)))


def _label(config: Config) -> str:
    m, n, k, group, warps, stages = (config.get(knob, "-") for knob in REQUIRED)
    others = (f" {knob}={value}" for knob, value in config.items() if knob not in REQUIRED)
    return f"{m}x{n}x{k} g{group} w{warps} s{stages}{''.join(others)}"
