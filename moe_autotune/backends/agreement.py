"""How the ranks of one server come to take the same backend."""

from moe_autotune import log
from moe_autotune.backends.checkpoint import installed_libraries
from moe_autotune.backends.loading import Deployment, Swap, decide
from moe_autotune.deadline import Deadline
from moe_autotune.engine.boundary import KEEPING
from moe_autotune.settings import Settings
from moe_autotune.warmup.ranks import Ranks

WAIT_S = 30.0
"""How long the first rank waits for the others. They wait twice as long for it."""
_TOPIC = "backend"


def decide_together(settings: Settings, deployment: Deployment, ranks: Ranks) -> Swap | None:
    """The first rank decides, from its own cache. If any rank is late, none swaps."""
    may_swap = settings.takes_best and deployment.checkpoint and not deployment.why_fixed
    if ranks.size == 1 or not may_swap:
        return None if ranks.rank else decide(settings, deployment)
    host = deployment.version, deployment.device, installed_libraries()
    swap: Swap | None = None
    if ranks.rank:
        ranks.publish(f"host/{ranks.rank}", host)
        if not (swap := ranks.await_agreement(_TOPIC, swap, Deadline.after(2 * WAIT_S))):
            return None
        return swap._replace(
            announcement=f"taking the backend {swap.chosen.backend}, as rank 0 does",
            probation=swap.probation.on_another_rank(settings.cache),
        )

    deadline = Deadline.after(WAIT_S)
    try:
        if all(ranks.receive(f"host/{rank}", deadline) == host for rank in range(1, ranks.size)):
            swap = decide(settings, deployment)
        else:
            log.warn_once(
                f"{KEEPING}, because a rank is late or has another GPU or other libraries"
            )
    finally:
        agreed = ranks.agree(_TOPIC, swap)
    if swap and not agreed:
        swap.probation.withdraw()
        log.warn_once(f"{KEEPING}, because another rank has stopped waiting for this one's choice")
        return None
    return swap
