"""What the backends tell the `tfenv` logger."""

from __future__ import annotations

import logging
from time import perf_counter
from typing import Self

from tfenv.errors import redact

logger = logging.getLogger("tfenv")


class logged_request:
    """Logs a `with` block as one request. The block adds its content to `byte_count`."""

    def __init__(self, operation: str, path: str, byte_count: int = 0) -> None:
        self.operation, self.path, self.byte_count = operation, path, byte_count
        self._start = perf_counter() if logger.isEnabledFor(logging.DEBUG) else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self.end(kind)

    def end(self, kind: type[BaseException] | None = None) -> None:
        if self._start is not None:
            logger.debug(
                "%s %r: %d bytes, %.1f ms%s",
                self.operation,
                redact(self.path),
                self.byte_count,
                (perf_counter() - self._start) * 1000,
                f", {kind.__name__}" if kind else "",
            )
