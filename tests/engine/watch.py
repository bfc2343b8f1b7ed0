"""Records what reaches the kernel's launch, and makes chosen configs misbehave there."""

import functools
import json
import os
import signal
import sys
import types
import zlib

import torch.distributed as dist

from moe_autotune.engine.group import LayerGroup
from moe_autotune.engine.own_group import OwnGroup
from moe_autotune.families import own_names
from moe_autotune.kernels import decode, grouped
from moe_autotune.measure import latency, timers
from moe_autotune.records import Config
from tests.engine.engine import NAME, driver

KNOBS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M")
TRITONS_DEFAULTS = {"num_warps": 4, "num_stages": 3}
_timing = []


def own_ms(family, tokens):
    """Against stock's 10, the decode kernel wins up to 4 tokens and the grouped one up to 8."""
    return 2 * tokens if family == own_names.DECODE else 5 if tokens <= 8 else 20


def use_virtual_clock():
    """On this device stock is the slowest, and every run has the same winners.

    A launch that is only being timed is recorded and not interpreted, as nothing reads its output.
    """
    clock, run, run_ours = [0.0], LayerGroup.run, OwnGroup.run

    def stopwatch(work):
        start, _timing[:] = clock[0], [work]
        try:
            work()
        finally:
            _timing.clear()
        return clock[0] - start

    def timed(group, candidate, layer, hidden, *routing):
        is_stock = candidate == group.stock(len(hidden))
        clock[0] += 10 if is_stock else 1 + zlib.crc32(repr(candidate).encode()) % 8
        return run(group, candidate, layer, hidden, *routing)

    def ours_timed(group, candidate, layer, hidden, *routing, **options):
        if candidate.family in own_names.NAMES:
            luck = zlib.crc32(repr(candidate).encode()) % 8 / 100
            clock[0] += own_ms(candidate.family, len(hidden)) + luck
        return run_ours(group, candidate, layer, hidden, *routing, **options)

    LayerGroup.run, OwnGroup.run = timed, ours_timed
    timers.Timer.prepare = lambda timer, work: functools.partial(stopwatch, work)
    return clock


def watch_kernels(record, faults=()):
    """A fault is the knobs that it applies to, and what a launch with them does."""

    def watch(kernel):
        launch = kernel.run

        def run(*args, **kwargs):
            given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
            config = {knob: given[knob] for knob in KNOBS}
            config |= {knob: given.get(knob, usual) for knob, usual in TRITONS_DEFAULTS.items()}
            if given.get("b_desc") is not None:
                config["USE_TMA"] = True
            gemm = "down" if given["MUL_ROUTED_WEIGHT"] else "up"
            if gemm == "up":
                tokens[:] = [len(given["a_ptr"])]
            experts = len(given["b_ptr"])
            facts = {"tokens": tokens[0], "gemm": gemm, "config": config, "experts": experts}
            profiled = bool(_timing) and _timing[0].__module__ == latency.__name__
            record(facts | {"loads": _loads(given), "timed": bool(_timing), "profiled": profiled})
            fault = next((does for when, does in faults if when.items() <= config.items()), None)
            # The same config with TMA is another candidate, and would cost a start of its own.
            if fault == "kill" and (Config(config), "kill") in faults:
                os.kill(os.getpid(), signal.SIGKILL)
            if fault == "raise":
                raise RuntimeError("this config is made to fail")
            return None if fault == "nothing" or _timing else launch(*args, **kwargs)

        kernel.run = run

    def watch_ours(module, name):
        launch = module.run

        def run(experts, up, down, hidden, *rest, **options):
            record({"tokens": len(hidden), "gemm": name, "config": up, "timed": bool(_timing)})
            return None if _timing else launch(experts, up, down, hidden, *rest, **options)

        module.run = run

    tokens = [0]
    for kernel in driver.KERNELS:
        watch(kernel)
    watch_ours(decode, own_names.DECODE)
    watch_ours(grouped, own_names.GROUPED)


def _loads(given):
    """Each expert's rows, as the kernel is told them."""
    pairs, experts = given["sorted_token_ids_ptr"], given["expert_ids_ptr"]
    if pairs is not None:
        pairs = pairs[: int(given["num_tokens_post_padded_ptr"])]
        experts = experts.repeat_interleave(given["BLOCK_SIZE_M"])[: len(pairs)]
        experts = experts[pairs < given["num_valid_tokens"]]
    return experts[experts >= 0].bincount(minlength=len(given["b_ptr"])).tolist()


def record_in(folder):
    """For every rank. What is launched once `folder/serving` exists counts as serving."""
    traced = []

    def record(launch):
        serving = (folder / "serving").exists()
        if serving and not traced:
            traced.append((folder / "patched.json").write_text(json.dumps(_patched())))
        with (folder / "launches.jsonl").open("a") as file:
            file.write(json.dumps(launch | {"serving": serving, "rank": dist.get_rank()}) + "\n")

    return record


def _patched():
    """Our functions that have taken the place of the engine's."""
    modules = [m for name, m in list(sys.modules.items()) if name.startswith(f"{NAME}.")]
    classes = [v for module in modules for v in vars(module).values() if issubclass(type(v), type)]
    functions = (
        (
            name,
            getattr(value, "__func__", value)
            if type(value) in (staticmethod, classmethod)
            else value,
        )
        for owner in (*modules, *classes)
        for name, value in vars(owner).items()
    )
    return sorted(
        {
            name
            for name, value in functions
            if type(value) is types.FunctionType
            and f"moe_autotune_{NAME}" in value.__code__.co_filename
            and "emulation" not in value.__code__.co_filename
        }
    )
