"""One backend's trial in a backend race: it is built, tuned, checked and timed.

It is timed as it would serve, with our kernels in front of it wherever they have beaten it.
A trial is a process of its own, since an engine is configured once per process, and since a backend
may crash or hang. `trials.py` starts it as `python -m moe_autotune.backends.trial FOLDER`.
"""

import dataclasses
import logging
import pickle
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from moe_autotune import log
from moe_autotune.backends.forecast import installed_libraries
from moe_autotune.errors import AutotuneError, UnsupportedError, describe
from moe_autotune.offline import ahead
from moe_autotune.policy.buckets import TOKEN_GRID
from moe_autotune.policy.forecast import observed_of
from moe_autotune.records import BackendCurve
from moe_autotune.server import unwatched
from moe_autotune.store.codec import id_of
from moe_autotune.store.file import read_cache

if TYPE_CHECKING:
    from moe_autotune.engine.group import LayerGroup
    from moe_autotune.offline.first_rank import Built

TASK, OUTCOME, _OUTPUTS = "task.pickle", "outcome.pickle", "default-outputs.pt"


class Task(NamedTuple):
    """What a trial is to do. The backend is the one in the job's target."""

    job: ahead.Job
    earlier: Sequence[BackendCurve]
    """The curves of this race so far, with the default's first. The default's trial has none."""


class Outcome(NamedTuple):
    """What a trial has found."""

    curve: BackendCurve
    unfinished: int = 0
    """How many buckets and latency rows the backend's own tuning has left."""
    rivals: Sequence[str] = ()
    """The other backends to try. Only the default's trial names them."""
    same_as: str = ""
    """The earlier backend whose kernel the engine ran for this name, if there is one."""
    is_tuned: bool = True
    """Whether the backend was timed on all that its own tuning can find."""


class NoRace(NamedTuple):
    """The default's trial has found that the server of this command would take no rival."""

    why: str


def main() -> None:
    folder = Path(sys.argv[1])
    task: Task = pickle.loads((folder / TASK).read_bytes())
    log.logger.addHandler(logging.StreamHandler())
    log.logger.setLevel(logging.INFO)
    log.logger.propagate = False
    result: Outcome | NoRace | str
    try:
        with ahead.building(task.job) as built:
            may_skip = task.job.target.arguments and not task.earlier
            why = _why_no_race(built) if may_skip else ""
            result = NoRace(why) if why else _try_backend(task, built, folder / _OUTPUTS)
    except Exception as error:  # noqa: BLE001 - a backend can fail in any way
        traceback.print_exc()
        # An engine's refusal says more than our advice on how to build the model.
        is_refusal = task.earlier and isinstance(error, AutotuneError)
        result = _in_full((error.__cause__ or error) if is_refusal else error)
    (folder / OUTCOME).write_bytes(pickle.dumps(result))


def _in_full(error: BaseException) -> str:
    """The first line of an engine's error often says only that there is one."""
    return " ".join([describe(error), *str(error).strip().partition("\n")[2].split()])


def _try_backend(task: Task, built: "Built", default_outputs: Path) -> Outcome:
    import torch

    from moe_autotune.backends import backend_curve
    from moe_autotune.backends.tactic_tuning import tune_tactics
    from moe_autotune.engine.device import without_gradients

    job, group, contestant = task.job, _only_group(built), built.contestant()
    own = BackendCurve(
        group.environment,
        group.shape,
        id_of(group.shape),
        installed_libraries(),
        job.target.moe_backend,
        time.time(),
        kernel=group.kernel_source,
        implementation=contestant.implementation,
        backend_shape=group.shape,
        device_mib=backend_curve.device_mib(group.device),
        capability=0 if group.environment.interpreted else group.limits.capability,
        own_kernels=job.settings.has_own_kernels,
        requests=job.target.deployment.requests,
    )
    default = task.earlier[0] if task.earlier else own
    curve = dataclasses.replace(
        own,
        environment=default.environment,
        shape=default.shape,
        checkpoint=default.checkpoint,
        at=default.at,
    )
    for other in task.earlier:
        if (other.kernel, other.backend_shape) == (own.kernel, own.shape):
            return Outcome(curve, same_as=other.backend)
    if own.shape.fused_shared != default.shape.fused_shared:
        raise UnsupportedError("it runs the shared experts apart, so its times are not comparable")

    with without_gradients(inference_mode=built.inference_mode):
        memory = backend_curve.memory_bytes(group, contestant)
    left = ahead.tune_groups(job, built, unwatched, tune_tactics).get(
        group, ahead.Left(0, is_tuned=True)
    )
    counts = sorted(set(job.tokens)) or [t for t in TOKEN_GRID if t <= group.largest_batch]
    with without_gradients(inference_mode=built.inference_mode):
        outputs, problem = backend_curve.outputs_of(group, contestant), ""
        if task.earlier:
            expected = torch.load(default_outputs)
            problem = backend_curve.why_wrong(outputs, expected, default.shape.quantization)
            problem = problem or contestant.why_unfit
        else:
            torch.save(outputs, default_outputs)
        cache = read_cache(job.settings.cache)
        observed = observed_of(cache, default.shape, job.settings.workload, default.at)
        times = tuple(backend_curve.time_layer(group, contestant, counts, observed))
    curve = dataclasses.replace(
        curve,
        problem=problem,
        tokens=tuple(counts),
        nanoseconds=times,
        memory_mib=memory[group.largest_batch] / backend_curve.MIB,
        memory_tokens=tuple(memory),
        memory_kib=tuple(size >> 10 for size in memory.values()),
    )
    rivals = () if task.earlier else contestant.rivals()
    return Outcome(curve, left.unfinished, rivals, is_tuned=left.is_tuned)


def _why_no_race(built: "Built") -> str:
    try:
        _only_group(built)
        return built.contestant().why_unfit
    except UnsupportedError as error:
        return describe(error)


def _only_group(built: "Built") -> "LayerGroup":
    group, *others = built.groups
    if others:
        raise UnsupportedError("the model has several kinds of MoE layers, and a race takes one")
    if not group.runs_alone:
        raise UnsupportedError(group.why_untuned)
    return group


if __name__ == "__main__":
    # The classes must be pickled under this module's name, and not under `__main__`.
    from moe_autotune.backends import trial

    trial.main()
