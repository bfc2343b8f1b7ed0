"""What the commands ask of SGLang, as `offline.plugin.Plugin` describes it."""

import sys
from collections.abc import Mapping

from moe_autotune.offline.flags import Flags
from moe_autotune.offline.plugin import NO_PLAIN_HTTP, NO_TEXT, NOT_ALONE, Launch, Setup
from moe_autotune_sglang import FLAG, emulation
from moe_autotune_sglang.defaults import DEFAULTS as DEFAULTS
from moe_autotune_sglang.flags import OPTIONS as OPTIONS
from moe_autotune_sglang.flags import read_flags as read_flags
from moe_autotune_sglang.symbols import POINTS as POINTS

_WARMUP_CONTEXT = 64
"""SGLang's own warmup request needs this context, where a token is a byte."""

emulate = emulation.enter


def flags_against_ab(flags: Flags) -> dict[str, str]:
    found = {
        **{flag: NO_PLAIN_HTTP for flag in ("--ssl-keyfile", "--ssl-certfile") if flags.text(flag)},
        **{flag: NO_PLAIN_HTTP for flag in ("--grpc-mode", "--smg-grpc-mode") if flags.is_on(flag)},
        **{
            flag: NO_TEXT
            for flag in ("--skip-tokenizer-init", "--is-embedding")
            if flags.is_on(flag)
        },
        "--nnodes": flags.number("--nnodes") > 1 and NOT_ALONE,
        "--disaggregation-mode": flags.text("--disaggregation-mode") not in ("", "null")
        and NOT_ALONE,
    }
    return {flag: why for flag, why in found.items() if why}


def overriding_flags(flags: Flags, settings: Mapping[str, str]) -> list[str]:
    return [word for name, value in settings.items() for word in (f"{FLAG}-{name}", value)]


def demo_launch(setup: Setup, variables: Mapping[str, str]) -> Launch:
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", str(setup.model), FLAG]
    command += ["--moe-runner-backend", setup.backend]
    command += ["--max-running-requests", str(setup.max_requests)]
    command += ["--context-length", str(max(setup.context, _WARMUP_CONTEXT))]
    command += ["--chunked-prefill-size", str(setup.max_tokens), "--disable-radix-cache"]
    command += ["--enable-metrics"]
    if setup.emulated:
        command += emulation.flags()
        variables = emulation.environment(variables)
        if not setup.is_tiny:
            # A step takes so long here that SGLang would give up on its own requests, or take the
            # scheduler for stuck.
            command += ["--skip-server-warmup", "--watchdog-timeout", "86400"]
            variables["SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION"] = "0"
        return Launch(command, variables)
    if setup.is_tiny:
        # The tiny DeepSeek's latent size is not one that the other attention kernels support.
        command += ["--attention-backend", "triton", "--mem-fraction-static", "0.2"]
    return Launch(command, {**variables, **emulation.loopback()})
