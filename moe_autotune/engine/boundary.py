"""The edge between an engine and us: nothing that goes wrong on our side may cross it."""

import contextlib
from collections.abc import Iterator

from moe_autotune import log
from moe_autotune.errors import DeviceLostError, describe

NOT_RESTORING = "not restoring FlashInfer's tactics"


@contextlib.contextmanager
def falling_back_to_stock() -> Iterator[None]:
    """Log an error in the block and let the engine go on, unless the device is lost."""
    try:
        yield
    except DeviceLostError as error:
        # Nothing can be served on this device any more, and failing gets the server restarted.
        log.warn_once(f"{describe(error)}; the next start will skip that candidate")
        raise
    except Exception as error:  # noqa: BLE001 - nothing may cross the boundary
        log.warn_once(f"not tuned, serving on stock: {describe(error)}")
        log.debug("the failure in full:", exc_info=True)


@contextlib.contextmanager
def logging_errors(consequence: str) -> Iterator[None]:
    """Log an error as "consequence: error" and go on. Use it for steps that a start can skip."""
    try:
        yield
    except Exception as error:  # noqa: BLE001 - the rest of the start does not depend on the block
        log.warn_once(f"{consequence}: {describe(error)}")
        log.debug("the failure in full:", exc_info=True)
