"""What the commands ask of vLLM, as `offline.plugin.Plugin` describes it."""

import json
import sys
from collections.abc import Mapping

from moe_autotune.offline.flags import Flags
from moe_autotune.offline.plugin import NO_PLAIN_HTTP, NO_TEXT, NOT_ALONE, TOP_TOKENS, Launch, Setup
from moe_autotune_vllm import NAME, emulation
from moe_autotune_vllm.defaults import DEFAULTS as DEFAULTS
from moe_autotune_vllm.flags import OPTIONS as OPTIONS
from moe_autotune_vllm.flags import read_flags as read_flags
from moe_autotune_vllm.symbols import POINTS as POINTS

emulate = emulation.enter


def flags_against_ab(flags: Flags) -> dict[str, str]:
    replicas = flags.number("--data-parallel-size")
    local = flags.number("--data-parallel-size-local", default=replicas, least=0)
    is_on_ray = flags.text("--data-parallel-backend") == "ray"
    most_logprobs = flags.number("--max-logprobs", default=-1, least=-1)
    found = {
        **{f: NO_PLAIN_HTTP for f in ("--uds", "--ssl-keyfile", "--ssl-certfile") if flags.text(f)},
        "--grpc": flags.is_on("--grpc") and NO_PLAIN_HTTP,
        "--skip-tokenizer-init": flags.is_on("--skip-tokenizer-init") and NO_TEXT,
        "--max-logprobs": 0 <= most_logprobs < TOP_TOKENS and NO_TEXT,
        "--headless": flags.is_on("--headless") and NOT_ALONE,
        "--nnodes": flags.number("--nnodes") > 1 and NOT_ALONE,
        "--data-parallel-size-local": local < replicas and not is_on_ray and NOT_ALONE,
    }
    return {flag: why for flag, why in found.items() if why}


def overriding_flags(flags: Flags, settings: Mapping[str, str]) -> list[str]:
    """Fields given one by one replace the whole of an earlier object, so all are given again."""
    config = flags.json("--additional-config")
    config[NAME] = {**config[NAME], **settings}
    pairs = ((f"--additional-config.{key}", json.dumps(value)) for key, value in config.items())
    return [word for pair in pairs for word in pair]


def demo_launch(setup: Setup, variables: Mapping[str, str]) -> Launch:
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(setup.model)]
    command += ["--moe-backend", setup.backend, "--max-num-seqs", str(setup.max_requests)]
    command += ["--max-model-len", str(setup.context)]
    command += ["--max-num-batched-tokens", str(setup.max_tokens)]
    variables = {**variables, "MOE_AUTOTUNE": "1"}
    if setup.emulated:
        command += [] if setup.is_tiny else ["--kv-cache-memory-bytes", "1G"]
        return Launch([*command, "--enforce-eager"], emulation.environment(variables))
    variables |= emulation.LOOPBACK
    if setup.is_tiny:
        command += ["--gpu-memory-utilization", "0.2"]
        # The tiny DeepSeek's latent size is not one that the MLA kernels support.
        variables["VLLM_MLA_DISABLE"] = "1"
    return Launch(command, variables)
