"""What every fsspec backend shares: a client for each process, and the meaning of its errors."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import email.utils
import functools
import importlib.metadata
import os
import ssl
import sys
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import fsspec.asyn

from tfenv import errors
from tfenv._fork import call_after_fork, held_off
from tfenv.clock import NANOS_PER_SECOND, SYSTEM_CLOCK
from tfenv.errors import OpError
from tfenv.fs._log import logger
from tfenv.fs._ops.finalizers import this_thread

T = TypeVar("T")

# A parent's clients are never finalized in a child, where that would close shared sockets.
_inherited: list[object] = []

_CLASS_OF_STATUS: dict[int, type[OpError]] = {
    401: errors.UnauthenticatedError,
    403: errors.PermissionDeniedError,
    404: errors.NotFoundError,
    405: errors.UnimplementedError,
    408: errors.UnavailableError,
    409: errors.AbortedError,
    410: errors.NotFoundError,
    412: errors.AbortedError,
    413: errors.OutOfRangeError,
    416: errors.AbortedError,
    429: errors.UnavailableError,
    501: errors.UnimplementedError,
    507: errors.ResourceExhaustedError,
}


# fsspec gives a child a new event loop, but keeps the lock that it takes to make one.
call_after_fork(lambda module: getattr(module, "reset_lock", lambda: None)(), fsspec.asyn)


class _LastingExecutor(concurrent.futures.ThreadPoolExecutor):
    """Works on after the main thread has ended, when Python shuts every pool down."""

    def submit(
        self, fn: Callable[..., T], /, *args: Any, **kwargs: Any
    ) -> concurrent.futures.Future[T]:
        with contextlib.suppress(RuntimeError):
            return super().submit(fn, *args, **kwargs)
        future = concurrent.futures.Future[T]()
        try:
            future.set_result(fn(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


@functools.cache
def _prepare(loop: asyncio.AbstractEventLoop) -> None:
    # Clients look up host names and load certificates in the loop's executor.
    loop.set_default_executor(_LastingExecutor(thread_name_prefix="asyncio"))
    loop.call_soon_threadsafe(setattr, this_thread, "holds_up_requests", True)


def shared_loop() -> asyncio.AbstractEventLoop:
    loop: asyncio.AbstractEventLoop = fsspec.asyn.get_loop()
    _prepare(loop)
    return loop


class PerProcess(Generic[T]):
    """A value that is built on first use, and again after a `fork`."""

    def __init__(self, build: Callable[[], T]) -> None:
        self._build = build
        self._by_pid: dict[int, T] = {}

    @property
    def is_built(self) -> bool:
        return os.getpid() in self._by_pid

    def get(self) -> T:
        pid = os.getpid()
        if pid not in self._by_pid:
            with held_off():  # A client imports what it needs to find its credentials.
                self._by_pid.setdefault(pid, self._build())
        return self._by_pid[pid]

    def __del__(self, getpid: Callable[[], int] = os.getpid) -> None:
        _inherited.extend(value for pid, value in self._by_pid.items() if pid != getpid())


def refuse_if_finalizing() -> None:
    """Refuse a request while Python shuts down, since no thread is left to carry it."""
    if sys.is_finalizing():
        raise errors.FailedPreconditionError("Python is shutting down")


def require(package: str, thing: object, *names: str) -> None:
    """Fail unless a client's object has these private attributes, which tfenv is about to use."""
    for name in names:
        if not hasattr(thing, name):
            kind = thing if isinstance(thing, type) else type(thing)
            raise errors.UnimplementedError(
                f"tfenv needs {kind.__name__}.{name}, which {package}"
                f" {importlib.metadata.version(package)} lacks; install another version of either"
            )


def warn_of_idle_options(package: str, options: Mapping[str, Any], *names: str) -> None:
    """Name the given options that tune only the client's own buffers, which tfenv never uses."""
    if given := [name for name in names if options.get(name) not in (None, False)]:
        logger.warning(
            "These options of %s have no effect, as tfenv does its own buffering and caching: %s",
            package,
            ", ".join(given),
        )


def from_status(status: int, detail: str, *, retry_after: str | None = None) -> OpError:
    """Build the error that an HTTP status stands for, given any `Retry-After` header."""
    other = errors.UnavailableError if status >= 500 else errors.InvalidArgumentError
    # The server chose these words, so they are shown as one short line.
    words = " ".join("".join(c if c.isprintable() else " " for c in detail[:300]).split())
    seconds = _seconds_to_wait(retry_after or "")
    advice = f", retry after {seconds} s" if seconds else ""
    error = _CLASS_OF_STATUS.get(status, other)(f"{words} (HTTP {status}{advice})".lstrip())
    error._reply = errors.Reply(status, retry_after_seconds=seconds)
    return error


def _seconds_to_wait(retry_after: str) -> int:
    if retry_after.isdecimal():
        return int(retry_after[:18])
    then, now = nanos_of_date(retry_after) or 0, SYSTEM_CLOCK.now_nanos()
    return max(then // NANOS_PER_SECOND - now // NANOS_PER_SECOND, 0)


@functools.lru_cache(256)
def nanos_of_date(text: str | None) -> int | None:
    """Read the date in a header."""
    with contextlib.suppress(OverflowError, ValueError):
        if date := email.utils.parsedate_tz(text):
            return email.utils.mktime_tz(date) * NANOS_PER_SECOND
    return None


def translate(error: Exception) -> OpError:
    """Classify an exception that no backend knows better."""
    reason = f"{type(error).__name__}: {error}".removesuffix(": ")
    if isinstance(error, ssl.SSLCertVerificationError):
        return errors.UnauthenticatedError(reason)
    if isinstance(error, EOFError | ConnectionError):
        return errors.UnavailableError(reason)
    if isinstance(error, NotImplementedError | ImportError):
        return errors.UnimplementedError(reason)
    if isinstance(error, OSError):
        return errors.from_os_error(error)
    if isinstance(error, ValueError | TypeError):
        return errors.InvalidArgumentError(reason)
    return errors.UnknownError(reason)


def translate_local(error: Exception) -> OpError:
    """As `translate`, for a client that never reports a remote absence as an `OSError`."""
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return errors.InvalidArgumentError(
            f"The client needs a local file that is missing ({error})"
        )
    return translate(error)


class translating:
    """Lets no exception but tfenv's own out of a `with` block."""

    def __init__(self, classify: Callable[[Exception], OpError] = translate) -> None:
        self._classify = classify

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, OpError):
            # A traceback prints the cause, so a cause that quotes a secret is left out.
            quotes_secret = any(errors.redact(text) != text for text in (str(error), repr(error)))
            raise self._classify(error) from (None if quotes_secret else error)
