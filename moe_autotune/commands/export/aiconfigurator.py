"""A systems root for NVIDIA's AIConfigurator: its own data for one GPU, with our MoE table.

By its source, AISimulate reads the same folder, and keeps the command `aiconfigurator`.
"""

import importlib.util
import json
import re
import shlex
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow.parquet as pq

from moe_autotune.commands.selection import Selection
from moe_autotune.errors import AutotuneError
from moe_autotune.formats.latency import (
    WITH_SHARED,
    LatencyTable,
    curve_of,
    latency_rows,
    layer_text,
)
from moe_autotune.formats.latency_parquet import parquet_bytes
from moe_autotune.measure.routing import POWER_LAWS
from moe_autotune.policy.buckets import TOKEN_GRID
from moe_autotune.records import LatencyRow, Measurement

_PACKAGES = ("aiconfigurator_core", "aisimulate_core", "aisim_core")
"""The package that holds the data. AISimulate, the successor, has the two later names."""
_COMMANDS = ("aiconfigurator", "aisimulate", "aisim")
_MARKER = ".moe-autotune"
_SHARED_FILES = ("attention_lane_defaults.yaml", "perf_data_reuse_manifest.yaml")


def export_root(selection: Selection, root: Path, installed: Path | None, system: str) -> list[str]:
    """Write the root, and return what to tell the user. `installed` is where AIConfigurator is."""
    measurements = _of_one_environment(selection.measurements())
    environment, root = measurements[0].environment, root.absolute()
    engine, version = environment.engine, environment.engine_version
    if not re.fullmatch(r"\w+ \w[\w.+-]*", f"{engine} {version}", re.ASCII):
        raise AutotuneError(f"{engine!r} {version!r} cannot be the names of folders")
    if "," in str(root):
        raise AutotuneError(f"--systems-paths would split {root} at its comma; choose another -o")
    systems = _find_systems(installed)
    system = _choose_system(systems, environment.device, system)
    if not any((systems / "data" / system).glob(f"gemm/{engine}")):
        raise AutotuneError(f"AIConfigurator has no data of {engine} on {system} to add ours to")
    # AIConfigurator takes the first of two rows that differ only in their kernel, so we choose one.
    rows = latency_rows(measurements, lambda row: curve_of(row)._replace(kernel_source=""))

    _clear(root, systems)
    shutil.copytree(systems / "data" / system, root / "data" / system)
    for name in (f"{system}.yaml", *_SHARED_FILES):
        if (systems / name).exists():
            shutil.copyfile(systems / name, root / name)
    _add_table(root, system, engine, version, rows)

    notes = [f"wrote {len(rows)} rows of {engine} {version} on {environment.device} to {root}"]
    notes.append(
        "warning: a layer or layout that is not listed below was not measured, and will be "
        f"answered from NVIDIA's rows for another version of {engine}"
    )
    curves: dict[LatencyRow, list[LatencyRow]] = defaultdict(list)
    for row in rows:
        curves[curve_of(row)].append(row)
    shapes = {curve_of(latency_rows([m])[0]): m.shape for m in measurements}
    for key, curve in curves.items():
        notes += [f"[{layer_text(key)}]", *_gaps(curve)]
        notes.append(f"  {_command(root, system, key, selection.models.get(shapes[key], ''))}")
    return notes


def _of_one_environment(measurements: Sequence[Measurement]) -> list[Measurement]:
    real = [m for m in measurements if not m.environment.interpreted]
    if not real:
        raise AutotuneError(
            "these rows were timed on the Triton interpreter, and cannot pass for a GPU's; "
            "tune on a GPU, or export them as CSV"
        )
    found = {(e.engine, e.engine_version, e.device) for e in (m.environment for m in real)}
    if len(found) > 1:
        listed = "; ".join(" ".join(each) for each in sorted(found))
        raise AutotuneError(
            f"a root holds one environment; choose with --engine, --version or --device: {listed}"
        )
    triton_version = max(real, key=lambda m: m.at).environment.triton_version
    return [m for m in real if m.environment.triton_version == triton_version]


def _find_systems(installed: Path | None) -> Path:
    """Find AIConfigurator's data. It pins its dependencies, so it is usually in another venv."""
    places = [installed] if installed else []
    if not installed:
        specs = filter(None, map(importlib.util.find_spec, _PACKAGES))
        places += [Path(spec.origin).parent for spec in specs if spec.origin]
        commands = filter(None, map(shutil.which, _COMMANDS))
        places += [Path(command).resolve().parents[1] for command in commands]
    for place in places:
        inside = [
            systems
            for package in _PACKAGES
            for folder in ("", "lib/*/*-packages/")
            for systems in place.glob(f"{folder}{package}/systems")
        ]
        for systems in (place, place / "systems", *inside):
            if (systems / "data").is_dir() and any(systems.glob("*.yaml")):
                return systems
    raise AutotuneError(
        "found neither AIConfigurator nor AISimulate "
        f"{f'in {installed}' if installed else 'here or on the PATH'}; "
        "install aiconfigurator==0.12.0, and give its environment as --aiconfigurator DIR"
    )


def _choose_system(systems: Path, device: str, asked: str) -> str:
    """Returns the system that was asked for, or the one that NVIDIA measured on this device."""
    devices = {
        table.parents[3].name: pq.read_table(table, columns=["device"])["device"][0].as_py()
        for table in {
            t.parents[3]: t for t in systems.glob("data/*/moe/*/*/moe_perf.parquet")
        }.values()
    }
    system = asked or next((name for name in devices if devices[name] == device), "")
    if system not in devices:
        raise AutotuneError(
            f"AIConfigurator has no measured system {f'{asked!r}' if asked else f'for {device}'}; "
            f"name the one that it is with --system: {', '.join(sorted(devices))}"
        )
    return system


def _clear(root: Path, systems: Path) -> None:
    """Empty the root of an earlier export. Refuse any other folder, and follow no link."""
    if systems.resolve().is_relative_to(root.resolve()):
        raise AutotuneError(f"{root} holds AIConfigurator's own data; choose another -o")
    root.mkdir(parents=True, exist_ok=True)
    if any(root.iterdir()) and not (root / _MARKER).exists():
        raise AutotuneError(f"{root} is not empty and is no earlier export; choose another -o")
    (root / _MARKER).touch()
    for path in (root / "data", *root.glob("*.yaml")):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _add_table(root: Path, system: str, engine: str, version: str, rows: list[LatencyRow]) -> None:
    folder = root / "data" / system / "moe" / engine / version
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "moe_perf.parquet").write_bytes(parquet_bytes(LatencyTable(rows)))
    # JSON is valid YAML. Our version needs a slot, because AIConfigurator otherwise reads only
    # NVIDIA's versions and the very newest.
    meta = {"schema_version": 1, "tables": {"moe_perf": {"status": "complete"}}}
    slots = {"schema_version": 1, "overrides": {system: {engine: {"current": version}}}}
    (folder / "collection_meta.yaml").write_text(json.dumps(meta))
    (root / "query_versions.yaml").write_text(json.dumps(slots))


def _gaps(curve: Sequence[LatencyRow]) -> Iterator[str]:
    measured = {(row.num_tokens, row.distribution) for row in curve}
    gaps = {law: [t for t in TOKEN_GRID if (t, law) not in measured] for law in POWER_LAWS}
    for law, counts in gaps.items():
        if counts:
            yield f"  {law} is missing at {', '.join(map(str, counts))} tokens"
    if any(gaps.values()):
        yield "  AIConfigurator fills those with NVIDIA's rows; `tune` measures the whole grid"
    if curve[0].kernel_source.endswith(WITH_SHARED):
        yield "  these rows include the fused shared experts, which AIConfigurator adds once more"


def _command(root: Path, system: str, row: LatencyRow, model: str) -> str:
    # `tune` takes a file, but AIConfigurator takes only a folder or an id.
    if model.endswith(".json"):
        model = str(Path(model).parent) if Path(model).name == "config.json" else ""
    options = {
        "model-path": model or "MODEL",
        "system": system,
        "backend": row.framework.lower(),
        "backend-version": row.version,
        "systems-paths": f"{root},default",
        "tp-size": row.moe_tp_size * row.moe_ep_size,
        "moe-tp-size": row.moe_tp_size,
        "moe-ep-size": row.moe_ep_size,
        "moe-quant-mode": row.moe_dtype.replace("float16", "bfloat16"),
    }
    words = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    return shlex.join(["aiconfigurator", "cli", "estimate", *words])
