"""Tunes an inference server's fused MoE kernels while it starts.

The names in `__all__` are public, as are the command line, the settings and the cache file. Every
module in this package is internal. A name is imported when it is first used, so that a server's
workers load none of them.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.3.0"

if TYPE_CHECKING:
    from moe_autotune.api import compare as compare
    from moe_autotune.api import convert as convert
    from moe_autotune.api import doctor as doctor
    from moe_autotune.api import export as export
    from moe_autotune.api import import_files as import_files
    from moe_autotune.api import latency as latency
    from moe_autotune.api import plan as plan
    from moe_autotune.api import report as report
    from moe_autotune.api import show as show
    from moe_autotune.api import tune as tune
    from moe_autotune.commands.compare import Comparison as Comparison
    from moe_autotune.commands.doctor import Diagnosis as Diagnosis
    from moe_autotune.commands.import_files import Imported as Imported
    from moe_autotune.commands.latency import Latency as Latency
    from moe_autotune.commands.plan import Plan as Plan
    from moe_autotune.commands.tune import Tuned as Tuned
    from moe_autotune.errors import AutotuneError as AutotuneError
    from moe_autotune.records import LayerShape as LayerShape
else:
    # A type checker must not see `__getattr__`, or it would accept any name as an attribute.
    _MODULES = {
        "AutotuneError": "errors",
        "Comparison": "commands.compare",
        "Diagnosis": "commands.doctor",
        "Imported": "commands.import_files",
        "Latency": "commands.latency",
        "LayerShape": "records",
        "Plan": "commands.plan",
        "Tuned": "commands.tune",
        **dict.fromkeys(("plan", "tune", "doctor", "show", "latency", "report"), "api"),
        **dict.fromkeys(("export", "convert", "compare", "import_files"), "api"),
    }
    __all__ = ["__version__", *_MODULES]

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
