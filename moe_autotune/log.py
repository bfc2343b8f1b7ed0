"""Lines for the server's log. Each starts with the product's name, so one grep finds them all."""

import functools
import logging

PREFIX = "moe-autotune: "
logger = logging.getLogger("moe_autotune")


def debug(message: str, *, exc_info: bool = False) -> None:
    logger.debug("%s%s", PREFIX, message, exc_info=exc_info, stacklevel=2)


def info(message: str) -> None:
    logger.info("%s", "\n".join(PREFIX + line for line in message.splitlines()), stacklevel=2)


@functools.cache
def warn_once(message: str) -> None:
    logger.warning("%s%s", PREFIX, message, stacklevel=2)
