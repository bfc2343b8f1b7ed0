"""Starting an engine on a CPU, under Triton's interpreter.

The wheel registers no emulation with either engine. Each one's entry point lies in a `site` folder
that only these functions put on the path, so no variable or flag can switch it on in production.
"""

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

Variables = dict[str, str]

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}


def interpreted(base: Mapping[str, str], site: Path) -> Variables:
    """Returns `base` with Triton's interpreter switched on, and `site` on Python's path."""
    variables = {
        **base,
        "PYTHONPATH": os.pathsep.join(filter(None, (str(site), base.get("PYTHONPATH")))),
        "TRITON_INTERPRET": "1",
        # If this variable is unset, vLLM swaps Triton for a placeholder.
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    # Without cached bytecode, each import of an engine costs 20 s.
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    return variables


def enter(engine: str, variables: Variables, site: Path, *, interpret: bool) -> None:
    """Switch this process to emulation.

    Without `interpret`, kernels go to the real compiler, and the caller must provide a driver.
    """
    if {engine, "triton"} & sys.modules.keys():
        raise RuntimeError("emulation must begin before the engine and Triton are imported")
    os.environ.update(variables, TRITON_INTERPRET=str(int(interpret)))
    sys.path.insert(0, str(site))
    sys.dont_write_bytecode = False


def run_command(package: str, environment: Callable[[Mapping[str, str]], Variables]) -> None:
    """Replace this process with the command in its arguments, under the emulation's variables."""
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(f"usage: python -m {package} COMMAND [ARGUMENT...]")
    variables = environment(os.environ)
    # The engine and `python` must be this environment's, whether or not it is activated.
    variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    try:
        os.execvpe(sys.argv[1], sys.argv[1:], variables)
    except OSError as error:
        sys.exit(f"cannot run {sys.argv[1]}: {error.strerror}")
