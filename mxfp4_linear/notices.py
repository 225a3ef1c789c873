"""Messages that are worth saying once, however many layers and calls they apply to."""

import functools
import logging

logger = logging.getLogger("mxfp4_linear")


@functools.cache
def info_once(message: str) -> None:
    logger.info(message)


@functools.cache
def warn_once(message: str) -> None:
    logger.warning(message)
