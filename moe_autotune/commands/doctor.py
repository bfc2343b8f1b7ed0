"""Why a server that started here, with this environment, would or would not be tuned."""

import importlib.metadata
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from moe_autotune.engine.description import EngineDescription
from moe_autotune.errors import AutotuneError, CacheError, SettingError, describe
from moe_autotune.formats.model_config import read_model
from moe_autotune.offline import installed
from moe_autotune.offline.next_start import served_next
from moe_autotune.records import UNTUNED, Decision, Measurement
from moe_autotune.settings import SWITCH, Mode, default_cache, is_switched_off, load_settings
from moe_autotune.store.file import read_cache, verify_usable

if TYPE_CHECKING:
    import torch

_PLUGIN = "moe_autotune"


@dataclass(frozen=True)
class Finding:
    """The result of one check, with the way to fix it if it needs one."""

    topic: str
    status: Literal["ok", "note", "fail"]
    """One `fail` means that nothing would be tuned."""
    text: str
    fix: str = ""


@dataclass(frozen=True)
class Diagnosis:
    """All the findings of `doctor`."""

    findings: list[Finding]

    @property
    def ok(self) -> bool:
        return all(finding.status != "fail" for finding in self.findings)


def diagnose(asked: str, target: installed.Target, cache: Path | None) -> Diagnosis:
    mode, findings = _settings()
    try:
        path = cache or default_cache()
    except SettingError:
        # `_settings` has already made a finding of this error.
        path = None
    findings += [_cache(path, mode)] if path else []
    try:
        engine = installed.choose_engine(asked)
    except AutotuneError as error:
        return Diagnosis([_failure("engine", error), *findings])
    version = importlib.metadata.version(engine.name)
    findings.insert(0, Finding("engine", "ok", f"{engine.name} {version}"))
    findings += _switching_on(engine)
    device = installed.find_device()
    findings.append(_device(device))
    installed.prepare(engine, device)
    findings += (hooks := list(_hooks(engine)))
    if not target.model:
        findings.append(_usual_backend(engine, path))
    elif Diagnosis(hooks).ok:
        try:
            findings += _layers(engine, device, target)
        except AutotuneError as error:
            findings.append(_failure("model", error))
    return Diagnosis(findings)


def _failure(topic: str, error: AutotuneError) -> Finding:
    cause, _, fix = describe(error).rpartition("; ")
    return Finding(topic, "fail", cause or fix, fix if cause else "")


def _settings() -> tuple[Mode, list[Finding]]:
    def finding(status: Literal["ok", "note", "fail"], text: str, fix: str = "") -> list[Finding]:
        return [Finding("settings", status, text, fix)]

    try:
        settings = load_settings(listed=True)
    except SettingError as error:
        return Mode.TUNE, finding("fail", f"the server would not start: {error}", "correct it")
    if is_switched_off():
        return Mode.OFF, finding("fail", f"{SWITCH} switches the plugin off", f"set {SWITCH}=1")
    if settings is None or settings.mode is Mode.OBSERVE:
        text = f"mode {settings.mode if settings else Mode.OFF} tunes nothing"
        return Mode.OFF, finding("fail", text, f"unset {SWITCH}_MODE")
    text = f"mode {settings.mode}, budget {settings.budget_s:g} s, workload {settings.workload}"
    return settings.mode, finding("ok", text)


def _cache(path: Path, mode: Mode) -> Finding:
    elsewhere = f"set {SWITCH}_CACHE to a file on a volume that the server's user can write"
    try:
        cache = read_cache(path)
        known = cache.read(Decision)
    except CacheError as error:
        if type(error) is CacheError or mode is Mode.USE:
            return Finding("cache", "fail", describe(error), elsewhere)
        return Finding("cache", "note", describe(error), "restore it, or a start sets it aside")
    decisions, scopes = len(known), {(d.environment, d.shape, d.workload) for d in known}
    if mode is Mode.USE and not any(served_next(cache, path, *s).decisions for s in scopes):
        return Finding("cache", "fail", f"mode use serves nothing of {path}", "fill it with `tune`")
    try:
        if mode is not Mode.USE:
            verify_usable(path)
    except CacheError as error:
        text = f"{describe(error)}, so only its {decisions} decisions can be served"
        return Finding("cache", "note" if decisions else "fail", text, elsewhere)
    holds = f"holds {decisions} decisions" if path.exists() else "will be created"
    return Finding("cache", "ok", f"{path} {holds}")


def _switching_on(engine: EngineDescription) -> Iterator[Finding]:
    variable = engine.plugins_variable
    allowed = [name.strip() for name in os.environ.get(variable, "").split(",") if name.strip()]
    is_limited = allowed or (variable in os.environ and engine.empty_list_hides_plugins)
    if not importlib.metadata.entry_points(group=engine.entry_point_group, name=_PLUGIN):
        yield Finding(
            "plugin", "fail", f"{engine.name} cannot find it", "install it with pip, here"
        )
    elif is_limited and _PLUGIN not in allowed:
        fix = f"unset it, or set {variable}={','.join([*allowed, _PLUGIN])}"
        yield Finding("plugin", "fail", f"{variable} hides it", fix)
    elif _PLUGIN in allowed or os.environ.get(SWITCH, "").strip():
        yield Finding("plugin", "ok", f"{engine.name} will load it")
    else:
        fix = f"set {SWITCH}=1, unless the server's command line has the flag"
        yield Finding("plugin", "note", "no variable switches it on", fix)
    if os.environ.get(name := engine.deterministic_variable, "").lower() in ("1", "true"):
        yield Finding("plugin", "fail", f"{name} needs one config for all token counts", "unset it")


def _device(device: "torch.device") -> Finding:
    import torch

    if device.type != "cpu":
        module = torch.get_device_module(device)
        text = f"{module.device_count()} x {module.get_device_name(device)}"
        return Finding("device", "ok", f"{text}, torch {torch.__version__}")
    if os.environ.get("TRITON_INTERPRET") == "1":
        return Finding("device", "note", "Triton's interpreter, whose winners serve no GPU")
    fix = "run this where the server runs, and check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
    return Finding("device", "fail", f"torch {torch.__version__} finds no GPU", fix)


def _hooks(engine: EngineDescription) -> Iterator[Finding]:
    symbols = engine.module("symbols")
    fix = f"upgrade {engine.name} if it is old, and moe-autotune if {engine.name} is new"
    try:
        symbols.verify([])
    except AutotuneError as error:
        yield Finding("hook", "fail", describe(error), f"upgrade {engine.name}")
        return
    optional = {
        "Marlin layers are only measured": symbols.MARLIN,
        "winners cannot be exported as config files": symbols.FILES,
        "`tune` cannot build a model": symbols.OFFLINE,
    }
    for loss, names in {"": symbols.SERVER, **optional}.items():
        for name, entry in names.items():
            try:
                symbols.verify([name])
            except Exception as error:  # noqa: BLE001 - importing an engine can fail in any way
                text = f"{loss}: {describe(error)}".removeprefix(": ")
                yield Finding("hook", "note" if loss else "fail", text, fix)
            else:
                yield Finding("hook", "ok", entry.path)


def _usual_backend(engine: EngineDescription, path: Path | None) -> Finding:
    try:
        rows = read_cache(path).read(Measurement) if path else []
    except CacheError:
        rows = []
    rows = [row for row in rows if row.environment.engine == engine.name]
    last = max(rows, key=lambda row: row.at, default=None)
    if last and last.candidate.family == UNTUNED:
        text = f"the last start ran [{last.shape}] on {last.kernel_source}, which is not tuned"
        return Finding("backend", "note", text, engine.advice(last.shape, last.kernel_source))
    text = "it depends on the model, and only Triton and Marlin are tuned"
    return Finding("backend", "note", text, "give MODEL and the server's options, to check it")


def _layers(
    engine: EngineDescription, device: "torch.device", target: installed.Target
) -> list[Finding]:
    model = read_model(target.model)
    if not installed.can_run(model.sharded(target.tp, target.ep), device):
        return [
            Finding("backend", "note", f"{engine.name} chooses it by the GPU, and there is none")
        ]
    with installed.building(engine, model, target, device, max_tokens=1) as built:
        groups = built.groups
    untuned: Literal["note", "fail"] = "fail" if all(g.why_untuned for g in groups) else "note"
    return [
        Finding("backend", untuned, f"[{group.shape}]: {why[0]}", why[2])
        if (why := group.why_untuned.partition(". "))[0]
        else Finding("backend", "ok", f"[{group.shape}] runs on {group.kernel_source}")
        for group in groups
    ]
