"""The part of `plan` that depends on the engine and the GPU."""

import dataclasses
import functools
import importlib.metadata
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from moe_autotune.commands.plan.bundled import loaded_file
from moe_autotune.commands.plan.gain import expected_gains
from moe_autotune.devices import GPUS, Generation, find_gpu
from moe_autotune.engine.description import EngineDescription, known_engines
from moe_autotune.errors import InputError
from moe_autotune.families import marlin
from moe_autotune.families.own_names import DECODE, GROUPED
from moe_autotune.formats.engine_config import read_config_file
from moe_autotune.formats.model_config import Model
from moe_autotune.offline.defaults import OWN_CODE, Case, DefaultBackend, Defaults, Limits
from moe_autotune.offline.installed import installed_engines
from moe_autotune.offline.plugin import plugin_of
from moe_autotune.policy.buckets import Stock
from moe_autotune.policy.roofline import roofline_of
from moe_autotune.records import Candidate, Config, LayerShape

OF_NO_USE = "serve the model without the plugin, which would do nothing for it"
_ROOFLINE_TOKENS = (1, 16, 128, 1024, 8192)


class ServerOptions(NamedTuple):
    """The server that `plan` is asked about. Each field may be empty."""

    engine: str = ""
    engine_version: str = ""
    device: str = ""
    quantization: str = ""


@dataclass(frozen=True)
class Outlook:
    """What one engine would do with the layer on one GPU. None stands for unknown."""

    engine: str
    engine_version: str
    table_version: str
    """The nearest release on which the table of defaults was checked."""
    device: str
    backend: str | None
    tuned: bool | None
    """Whether the plugin tunes the default backend."""
    note: str
    """Why the backend is not known, or what may change it."""
    bundled: list[Path] | None
    """The engine's own config file that it would load, if the engine is installed."""
    roofline_ms: dict[int, float]
    """By token count, the least time of one layer under uniform routing. It is empty if unknown."""
    next_command: str
    next_why: str
    own_kernels: list[str] | None = None
    """Those of our kernels that would be raced in front of the backend."""
    expected_gains: dict[int, float] = dataclasses.field(default_factory=dict)
    """By token count, an estimate of their gain over the engine's Triton kernel, for the layer."""


def engine_for(options: ServerOptions) -> EngineDescription | None:
    """Returns the engine that is named, or else the installed one if an option needs an engine."""
    known, name = known_engines(), options.engine.strip().lower()
    if name and name not in known:
        raise InputError(f"{name!r} is no engine; use {' or '.join(known)}")
    if name or not any(options):
        return known.get(name)
    if len(installed := installed_engines()) != 1:
        raise InputError(f"the answer depends on the engine; add --engine {' or '.join(known)}")
    return installed[0]


def as_loaded(model: Model, engine: EngineDescription, flag: str) -> Model:
    """Returns the model with the weights that the engine's `--quantization` gives it."""
    on_loading = plugin_of(engine).DEFAULTS.on_loading
    if not flag or model.weights.kind:
        return model
    if flag not in on_loading:
        raise InputError(
            f"what {engine.title} makes of 16-bit experts under --quantization {flag} "
            "is not known; "
            f"use {', '.join(on_loading)}, or give the config of a quantized checkpoint"
        )
    weights = on_loading[flag]._replace(method=flag)
    shapes = tuple(
        dataclasses.replace(shape, quantization=weights.kind, quant_block=weights.block)
        for shape in model.shapes
    )
    return dataclasses.replace(model, shapes=shapes, weights=weights)


def outlook_of(
    engine: EngineDescription, model: Model, shape: LayerShape, options: ServerOptions
) -> tuple[Outlook, Limits | None, Stock | None]:
    """Returns the outlook, and what decides such a server's buckets as far as that is known.

    The next step is left to the caller, unless it is `OF_NO_USE`.
    """
    defaults, gpu = plugin_of(engine).DEFAULTS, find_gpu(options.device)
    installed = importlib.metadata.version(engine.name) if engine.installed_at() else ""
    version = options.engine_version.strip().lstrip("v") or installed or defaults.versions[-1]
    device = gpu.name if gpu else options.device.strip()
    checked = _nearest(version, defaults.versions)

    chosen, limits, flag = None, None, options.quantization
    if gpu is None or not gpu.has_known_defaults:
        known = (name for name, each in GPUS.items() if each.has_known_defaults)
        note = f"the table of defaults covers only {', '.join(known)}"
    else:
        limits = defaults.limits(gpu, shape.tp_size * shape.ep_size)
        if defaults.has_own_code(model):
            chosen, note = OWN_CODE, ""
        elif flag and not (model.weights.method and flag.startswith(model.weights.method)):
            note = f"--quantization {flag} may change it"
        else:
            chosen = defaults.backend(Case(shape, model.weights, model.model_type, gpu))
            note = chosen.note if chosen else "the table of defaults has no entry for this layer"
    if chosen and _release(version) != _release(checked):
        doubt = f"this is unconfirmed for {version}, on which the table was not checked"
        note = "; ".join(filter(None, [doubt, note]))

    files = None
    if installed and _release(installed) == _release(version):
        device, files = loaded_file(engine, shape, model, device)
    roofline = roofline_of(device, shape)
    least = (
        {t: roofline.ms(t, shape.active_experts(t)) for t in _ROOFLINE_TOKENS} if roofline else {}
    )
    about = engine.name, version, checked, device
    backend, tuned = (chosen.backend, chosen.is_tuned) if chosen else (None, None)
    why = OF_NO_USE if chosen and chosen.is_fixed else ""
    outlook = Outlook(*about, backend, tuned, note, files, least, "", why)
    return with_own_kernels(outlook, engine, shape), limits, _stock(defaults, shape, chosen, files)


def with_own_kernels(outlook: Outlook, engine: EngineDescription, shape: LayerShape) -> Outlook:
    device, backend = outlook.device, outlook.backend
    ours = _own_kernels_on(engine, shape, device, backend) if backend else None
    gains = expected_gains(device, shape, ours or ())
    return dataclasses.replace(outlook, own_kernels=ours, expected_gains=gains)


def _own_kernels_on(
    engine: EngineDescription, shape: LayerShape, device: str, backend: str
) -> list[str] | None:
    """A start may still decline them, for what only the live layer shows."""
    gpu, kind = find_gpu(device), shape.quantization
    if gpu is None or gpu.generation is None:
        return None
    is_readable = kind in plugin_of(engine).DEFAULTS.readable.get(backend, ())
    lacks_fp8 = "fp8" in kind and gpu.generation is Generation.AMPERE
    if not is_readable or lacks_fp8 or shape.dtype not in ("float16", "bfloat16"):
        return []
    has_tiles = (kind, shape.quant_block) in (("", 0), ("fp8_block", 128))
    return [DECODE, GROUPED] if has_tiles and gpu.generation is Generation.HOPPER else [DECODE]


def _release(version: str) -> list[int]:
    """Returns a version's numbers, such that 0.35 and 0.35.0+cu130 are equal."""
    return [*map(int, re.findall(r"\d{1,9}", version.partition("+")[0])), 0, 0][:3]


def _nearest(version: str, checked: Sequence[str]) -> str:
    """Returns the latest checked release that is not newer than `version`, or else the oldest."""
    older = [each for each in checked if _release(each) <= _release(version)]
    return older[-1] if older else checked[0]


def _stock(
    defaults: Defaults, shape: LayerShape, chosen: DefaultBackend | None, files: list[Path] | None
) -> Stock | None:
    """Returns a stand-in for stock that changes where stock does, as buckets do not span that."""
    if chosen is None or not chosen.is_tuned:
        return None
    if chosen.backend == marlin.NAME:
        share = shape.local_experts / shape.num_experts
        return lambda t: marlin.usual(math.ceil(t * share) * shape.topk / shape.local_experts)
    file = read_config_file(files[0]) if files else None

    @functools.cache
    def stock(tokens: int) -> Candidate:
        config = Config(
            file.at(tokens) if file else {"default": repr(defaults.triton_config(shape, tokens))}
        )
        return Candidate(chosen.backend, config, config)

    return stock
