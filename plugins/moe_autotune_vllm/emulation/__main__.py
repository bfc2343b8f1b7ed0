import os
import sys

from moe_autotune_vllm.emulation import environment

if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
    sys.exit("usage: python -m moe_autotune_vllm.emulation COMMAND [ARGUMENT...]")
variables = environment(os.environ)
# So that `vllm` and `python` are this environment's, whether or not it is activated.
variables["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])  # noqa: PTH120
try:
    os.execvpe(sys.argv[1], sys.argv[1:], variables)
except OSError as error:
    sys.exit(f"cannot run {sys.argv[1]}: {error.strerror}")
