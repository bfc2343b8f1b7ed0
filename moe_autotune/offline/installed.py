"""The installed engine, brought up in a command's own process."""

import contextlib
import importlib
import os
import shutil
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from moe_autotune import log
from moe_autotune.engine.description import EngineDescription, known_engines
from moe_autotune.errors import AutotuneError, InputError, UnsupportedError
from moe_autotune.formats.model_config import Model
from moe_autotune.offline.plugin import Target, plugin_of
from moe_autotune.records import LayerShape

if TYPE_CHECKING:
    import torch

    from moe_autotune.offline.first_rank import Built


def installed_engines() -> list[EngineDescription]:
    return [engine for engine in known_engines().values() if engine.installed_at()]


def choose_engine(asked: str = "") -> EngineDescription:
    known, asked = known_engines(), asked.lower()
    if asked and asked not in known:
        raise InputError(f"{asked!r} is no engine", fix=f"use {' or '.join(known)}")
    fitting = [engine for engine in installed_engines() if asked in ("", engine.name)]
    if not fitting:
        titles = " nor ".join(engine.title for engine in known.values())
        raise UnsupportedError(
            f"{f'{asked} is not' if asked else f'neither {titles} is'} installed here",
            fix="install moe-autotune into the engine's environment, and run it there",
        )
    if len(fitting) > 1:
        raise InputError("both engines are installed", fix="choose one with --engine")
    return fitting[0]


def find_device() -> "torch.device":
    """Returns this process's GPU, which torchrun may have assigned, or the CPU if there is none."""
    import torch

    kind = next((k for k in ("cuda", "xpu") if torch.get_device_module(k).is_available()), None)
    if kind is None:
        return torch.device("cpu")
    module, index = torch.get_device_module(kind), int(os.environ.get("LOCAL_RANK", 0))
    if index >= module.device_count():
        raise InputError(
            f"this host has {module.device_count()} GPUs; give torchrun no more --nproc-per-node"
        )
    module.set_device(index)
    return torch.device(kind, index)


def can_run(shape: LayerShape, device: "torch.device") -> bool:
    """Whether the layer can run on this device. On a CPU, the interpreter takes only a tiny one."""
    from moe_autotune.warmup.interpreted import is_tiny

    return device.type != "cpu" or is_tiny(shape)


def prepare(engine: EngineDescription, device: "torch.device") -> None:
    """Set up this process for the engine, before it is imported. On a CPU, it is emulated."""
    for name, value in engine.offline_variables.items():
        os.environ.setdefault(name, value)
    if device.type == "cpu" and engine.name not in sys.modules:
        plugin_of(engine).emulate()


@contextlib.contextmanager
def _folder(model: Model, *, trust_remote_code: bool) -> Iterator[str]:
    """Yields a folder or an id that the engine can load, whatever the config file is called."""
    path = model.config_file
    if path.name == "config.json":
        # The engine fetches a model's own code from the hub only if it is given the model's id.
        yield (
            model.name if trust_remote_code and not Path(model.name).exists() else str(path.parent)
        )
        return
    with tempfile.TemporaryDirectory(prefix="moe-autotune-") as folder:
        shutil.copyfile(path, Path(folder, "config.json"))
        if model.quantization_file:
            shutil.copyfile(model.quantization_file, Path(folder, "hf_quant_config.json"))
        yield folder


@contextlib.contextmanager
def building(
    engine: EngineDescription, model: Model, target: Target, device: "torch.device", max_tokens: int
) -> Iterator["Built"]:
    """Have the engine build the model's first rank, and yield its layer groups.

    If `max_tokens` is 0, the largest batch is that of the server.
    """
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(_folder(model, trust_remote_code=target.trust_remote_code))
        local = target._replace(model=folder)
        try:
            offline = importlib.import_module(f"moe_autotune_{engine.name}.offline")
            built = stack.enter_context(offline.build(local, device, max_tokens))
        except AutotuneError:
            raise
        except SystemExit as error:
            raise InputError(f"{engine.title} refuses the server's flags; see above") from error
        except Exception as error:
            log.debug("the engine's failure in full:", exc_info=True)
            raise UnsupportedError(
                f"{engine.name} cannot build this model ({_cause(error)})",
                fix="check the server's flags"
                if target.arguments
                else "give the server's own command line, after `--`",
            ) from error
        if not built.groups:
            raise UnsupportedError(f"{engine.name} does not run this model on its fused MoE layer")
        yield built


def _cause(error: Exception) -> str:
    """Returns the cause on one line. A pydantic error's first line only counts the others."""
    errors = getattr(error, "errors", None)
    text = errors()[0]["msg"] if callable(errors) else f"{type(error).__name__}: {error}"
    return textwrap.shorten(text, 300)
