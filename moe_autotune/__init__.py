"""Tunes an inference server's fused MoE kernels while it starts.

The names in `__all__` are public, as are the command line, the settings and the cache file. Every
module in this package is internal. A name is imported when it is first used, so that a server's
workers load none of them.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from moe_autotune.api import (
        compare,
        convert,
        doctor,
        export,
        import_files,
        latency,
        plan,
        report,
        show,
        tune,
    )
    from moe_autotune.commands.compare import Comparison
    from moe_autotune.commands.doctor import Diagnosis
    from moe_autotune.commands.import_files import Imported
    from moe_autotune.commands.latency import Latency
    from moe_autotune.commands.plan import Plan
    from moe_autotune.commands.tune import Tuned
    from moe_autotune.errors import AutotuneError
    from moe_autotune.records import LayerShape

__version__ = "0.3.0"
__all__ = [
    "AutotuneError",
    "Comparison",
    "Diagnosis",
    "Imported",
    "Latency",
    "LayerShape",
    "Plan",
    "Tuned",
    "__version__",
    "compare",
    "convert",
    "doctor",
    "export",
    "import_files",
    "latency",
    "plan",
    "report",
    "show",
    "tune",
]

_TYPES = {
    "AutotuneError": "errors",
    "Comparison": "commands.compare",
    "Diagnosis": "commands.doctor",
    "Imported": "commands.import_files",
    "Latency": "commands.latency",
    "LayerShape": "records",
    "Plan": "commands.plan",
    "Tuned": "commands.tune",
}

# A type checker must not see this, or it would accept any name as an attribute.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_TYPES.get(name, 'api')}"), name)
