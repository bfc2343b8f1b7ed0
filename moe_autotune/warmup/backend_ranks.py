"""How the ranks of one server come to take the same backend."""

import base64
import json

from moe_autotune import log
from moe_autotune.deadline import Deadline
from moe_autotune.engine.boundary import KEEPING
from moe_autotune.engine.checkpoint import installed_libraries
from moe_autotune.records import DEFAULT_BACKEND, BackendCurve
from moe_autotune.settings import Settings
from moe_autotune.store.cache import Cache
from moe_autotune.warmup import probation
from moe_autotune.warmup.backend import Deployment, Swap, decide, may_swap
from moe_autotune.warmup.ranks import Ranks

WAIT_S = 30.0
"""How long the first rank waits for the others. They wait twice as long for it."""
_TOPIC = "backend"


def decide_together(settings: Settings, deployment: Deployment, ranks: Ranks) -> Swap | None:
    """The first rank decides, from its own cache. If any rank is late, none swaps."""
    if ranks.size == 1 or not may_swap(settings, deployment):
        return None if ranks.rank else decide(settings, deployment)
    host = json.dumps([deployment.version, deployment.device, installed_libraries()]).encode()
    if ranks.rank:
        ranks.publish(f"host/{ranks.rank}", host)
        return _received(ranks.await_agreement(_TOPIC, DEFAULT_BACKEND, Deadline.after(2 * WAIT_S)))

    swap, deadline = None, Deadline.after(WAIT_S)
    try:
        if all(ranks.receive(f"host/{rank}", deadline) == host for rank in range(1, ranks.size)):
            swap = decide(settings, deployment)
        else:
            log.warn_once(
                f"{KEEPING}, because a rank is late or has another GPU or other libraries"
            )
    finally:
        agreed = ranks.agree(_TOPIC, _message(swap) if swap else DEFAULT_BACKEND)
    if swap and agreed == DEFAULT_BACKEND:
        probation.end(swap.entry)
        log.warn_once(f"{KEEPING}, because another rank has stopped waiting for this one's choice")
        return None
    return swap


def _message(swap: Swap) -> str:
    return base64.b64encode(Cache([swap.default, swap.chosen]).to_bytes()).decode()


def _received(message: str) -> Swap | None:
    if message == DEFAULT_BACKEND:
        return None
    curves = Cache.from_bytes(base64.b64decode(message)).read(BackendCurve)
    default, chosen = sorted(curves, key=lambda curve: curve.backend != DEFAULT_BACKEND)
    return Swap(default, chosen, f"taking the backend {chosen.backend}, as rank 0 does", entry="")
