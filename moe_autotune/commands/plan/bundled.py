"""Which of the config files that come with an engine it would load for a layer."""

import importlib.metadata
import re
from collections.abc import Iterator
from pathlib import Path

from moe_autotune.commands.names import devices_named
from moe_autotune.devices import find_gpu
from moe_autotune.engine.description import EngineDescription
from moe_autotune.errors import InputError
from moe_autotune.formats.engine_config import NAME
from moe_autotune.formats.model_config import Model
from moe_autotune.offline.plugin import plugin_of
from moe_autotune.records import LayerShape


def bundled_files(engine: EngineDescription, shape: LayerShape, model: Model) -> list[Path]:
    """Returns the installed engine's own config files for this shape, on any device."""
    names = plugin_of(engine).DEFAULTS.config_names
    return [path for path, device in _files(engine) if path.name in names(shape, model, device)]


def loaded_file(
    engine: EngineDescription, shape: LayerShape, model: Model, device: str
) -> tuple[str, list[Path]]:
    """Returns the device's whole name, and a list of the one file that is loaded there, if any."""
    names, folders = plugin_of(engine).DEFAULTS.config_names, _in_order(engine.config_folders())
    present = {path for path, _ in _files(engine)}

    def file_on(whole: str) -> list[Path]:
        paths = (folder / name for name in names(shape, model, whole) for folder in folders)
        return [path for path in paths if path in present][:1]

    found = {whole: file_on(whole) for whole in _whole_names(engine, device)}
    if len(found) == 1:
        return found.popitem()
    if any(found.values()):
        raise InputError(f"--device {device} may be {' or '.join(found)}; name one of them")
    return device, []


def _whole_names(engine: EngineDescription, device: str) -> list[str]:
    """Returns the names that a short one may stand for, from those of the engine's files."""
    known = {name.replace("_", " ") for _, name in _files(engine)}
    if find_gpu(device) or device in known or not re.search(r"\d", device):
        return [device]
    return sorted(devices_named(device, known)) or [device]


def _files(engine: EngineDescription) -> Iterator[tuple[Path, str]]:
    """Yields each config file of the engine's, with the device that its name gives."""
    for folder in engine.config_folders():
        for path in sorted(folder.glob("E=*.json")):
            if name := NAME.fullmatch(path.name):
                yield path, name["device"]


def _in_order(folders: list[Path]) -> list[Path]:
    """The folder for the installed Triton is read first, and then the others from the newest."""

    def numbers(text: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", text)]

    installed = [numbers(each.version) for each in importlib.metadata.distributions(name="triton")]
    return sorted(
        folders, key=lambda f: (numbers(f.name) in installed[:1], numbers(f.name)), reverse=True
    )
