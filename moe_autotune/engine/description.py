"""What the commands know about an engine without importing it.

Each plugin, a package named `moe_autotune_<engine>`, has a `description.py` with a `DESCRIPTION`.
"""

import dataclasses
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from moe_autotune.families import Features
from moe_autotune.records import BackendCurve, Candidate, LayerShape

_RACE = (
    "`moe-autotune tune -- COMMAND`, with the server's command and variables, finds the fastest"
    " backend"
)


@dataclass(frozen=True)
class ConfigFiles:
    """How an engine finds and reads its own files of tuned configs."""

    bundled: str
    """A pattern for the folders in the engine's package that hold the files it ships."""
    variable: str
    """The environment variable that points the engine at another folder."""
    write: Callable[[str, str, Mapping[int, Candidate]], dict[Path, bytes]]
    """A function that returns the files for a name, a Triton version and candidates by count."""
    has_down_config: bool
    """Whether the files can give the down GEMM a config of its own."""
    holds_anyway: Callable[[Candidate], bool] = lambda candidate: False
    """For files without a down config: whether they can hold this winner's two configs even so."""
    hides_bundled: bool = False
    """Whether the engine reads none of the files that it ships once `variable` is set."""


@dataclass(frozen=True)
class EngineDescription:
    """An engine's names, flags, variables and files."""

    name: str
    """The engine's Python package, which is also its name in the cache and in `--engine`."""
    title: str
    launchers: Sequence[str]
    """The words by which a command starts its server, with the usual ones first."""
    entry_point_group: str
    plugins_variable: str
    """The environment variable that lists the only plugins that the engine may load."""
    empty_list_hides_plugins: bool
    deterministic_variable: str
    backend_flag: str
    offline_variables: Mapping[str, str]
    """The variables that stop the engine from looking up its own address or reporting its use."""
    features: Features
    files: ConfigFiles
    tunable_backends: Mapping[str, str]
    """By kind of weights, a backend that we tune and that the engine accepts for them."""
    why_never: Callable[[BackendCurve, BackendCurve], str]
    """A function that says why a default must not give way to a rival in this engine, or ""."""
    flags_beside: Callable[[BackendCurve, bool], list[str]] = lambda default, has_draft: []
    """A function that returns what a server needs beside `backend_flag` to run a rival as raced."""
    as_launched: Callable[[LayerShape], LayerShape] = dataclasses.replace
    """A function that turns a cached shape into the one that limits the kernel's configs."""
    is_default: bool = False
    """Whether `demo` starts this engine if none is named."""
    serving_image: str = ""
    """A part of the name of its container images whose entry point is the first launcher."""

    def advice(self, shape: LayerShape, backend: str) -> str:
        """Returns a sentence on how to move a layer from `backend` to one that can be tuned."""
        name = self.tunable_backends.get(shape.quantization)
        if name is None or shape.dtype not in ("float16", "bfloat16"):
            return f"For these weights, no flag is known to select a kernel that is tuned; {_RACE}"
        arithmetic = ""
        if shape.quantization.startswith("w4a8"):
            arithmetic = "; it also changes the arithmetic, to 16-bit activations"
        elif shape.quantization and "deepgemm" in backend.lower().replace("_", ""):
            arithmetic = "; it may also change the arithmetic, as DeepGEMM rounds the scales"
        return (
            f"`{self.backend_flag} {name}` selects a kernel that can be tuned, but it may be "
            f"slower than the engine's choice, even when tuned{arithmetic}; {_RACE}"
        )

    def installed_at(self) -> Path | None:
        # A folder of this name in the working directory is found too, but it has no origin.
        spec = importlib.util.find_spec(self.name)
        return Path(spec.origin).parent if spec and spec.origin else None

    def config_folders(self) -> list[Path]:
        return sorted(root.glob(self.files.bundled)) if (root := self.installed_at()) else []


@functools.cache
def known_engines() -> dict[str, EngineDescription]:
    """Returns every engine that has a plugin, installed or not. The default engine is first."""
    files = (file for top in sys.path for file in Path(top).glob("moe_autotune_*/description.py"))
    packages = sorted({file.parent.name for file in files})
    found = [importlib.import_module(f"{name}.description").DESCRIPTION for name in packages]
    return {engine.name: engine for engine in sorted(found, key=lambda e: not e.is_default)}
