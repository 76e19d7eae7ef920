"""Says each thing once in the log, however many calls it holds for."""

from __future__ import annotations

import functools
import logging

logger = logging.getLogger(__name__)


@functools.lru_cache(maxsize=1024)
def log_once(message: str) -> None:
    logger.warning("Attention Pack: %s", message)
