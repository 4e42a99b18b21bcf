"""`stale_if_error`: values past their age, kept to stand in for a computation that fails."""

from __future__ import annotations

import concurrent.futures
import logging
from collections import OrderedDict
from typing import Any, NamedTuple, final

from tfenv import errors
from tfenv._text import printable
from tfenv.clock import NANOS_PER_SECOND

# Unlike asyncio's, these two are subclasses of `Exception`.
CANCELLATIONS = (errors.CancelledError, concurrent.futures.CancelledError)


class Grace(NamedTuple):
    """How long past its age a value may stand in, and the function's name for the log."""

    nanos: float = 0
    function_name: str = ""

    def log_use(self, error: Exception, nanos_past_age: float) -> None:
        # The key is left out, since arguments may be secrets.
        logging.getLogger("tfenv").warning(
            "%s failed, so a value that expired %.1f s ago is served: %s",
            self.function_name,
            nanos_past_age / NANOS_PER_SECOND,
            printable(errors.redact(f"{type(error).__name__}: {error}")),
        )


NO_GRACE = Grace()


class StaleValue(NamedTuple):
    key: Any
    value: Any
    expired_at: float
    size: int


@final
class StaleValues:
    """Expired values in the order of their expiry, and the sum of their sizes."""

    def __init__(self) -> None:
        self.by_key: OrderedDict[Any, StaleValue] = OrderedDict()
        self.size = 0

    def add(self, stale: StaleValue) -> None:
        self.by_key[stale.key] = stale
        self.size += stale.size

    def oldest(self) -> StaleValue:
        return next(iter(self.by_key.values()))

    def drop(self, key: Any, removed: list[Any]) -> None:
        if (stale := self.by_key.pop(key, None)) is not None:
            self.size -= stale.size
            removed.append((key, stale.value, "expired"))
