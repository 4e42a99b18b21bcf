"""Rules that make chosen file operations fail or take time."""

from __future__ import annotations

import collections
import dataclasses
import errno
import fnmatch
import math
import random
from collections.abc import Callable
from typing import Any, Literal, TypeVar, final, get_args

from tfenv._checks import whole_number
from tfenv.clock import Clock, Duration, to_nanos
from tfenv.errors import InvalidArgumentError, Reply, from_errno, redact
from tfenv.fs._paths import PathLike, to_text
from tfenv.testing._disk.disk import DiskLock

T = TypeVar("T")

Op = Literal[
    "open", "read", "write", "sync", "close", "rename", "delete", "mkdir", "list", "stat", "*"
]
When = Literal["before", "partway", "after"]
# An error has this as its reply if the call had its effect first.
LOST_REPLY = Reply()


@final
@dataclasses.dataclass(eq=False)
class Fault:
    """A rule that `Faults.add` made."""

    _faults: Faults
    _op: Op
    _pattern: str
    _error: int | None
    _when: When
    _delay_nanos: int
    _is_due: Callable[[int], bool]
    _most_hits: float
    _calls: int = 0
    _hits: int = 0
    _is_by_chance: bool = False
    _was_asked: bool = False

    @property
    def hits(self) -> int:
        """How many times the fault has fired."""
        self._was_asked = True
        return self._hits

    def remove(self) -> None:
        """Stop the fault from firing. Removing it again does nothing."""
        with self._faults._lock:
            self._faults._active = tuple(each for each in self._faults._active if each is not self)

    def __repr__(self) -> str:
        return (
            f"<Fault {self._when} {self._op} on {redact(self._pattern)!r}:"
            f" {self._hits} hits in {self._calls} matching calls>"
        )

    @property
    def _may_stay_unfired(self) -> bool:
        return self._was_asked or (self._is_by_chance and self._calls > 0)

    def _fires_on(self, op: str, paths: tuple[str, ...]) -> bool:
        """Count the call if it matches, and say whether it is one to fire on."""
        if self._op not in (op, "*") or not any(
            path == self._pattern or fnmatch.fnmatchcase(path, self._pattern) for path in paths
        ):
            return False
        self._calls += 1
        return self._is_due(self._calls) and self._hits < self._most_hits


@final
class Faults:
    """The faults of one `FakeEnv`, as its `faults`. Thread-safe."""

    def __init__(self, lock: DiskLock, clock: Clock, seed: str) -> None:
        self._lock = lock
        self._clock = clock
        self._seed = seed
        self._active: tuple[Fault, ...] = ()
        self._has_raised = False
        self._times_added: dict[str, int] = collections.defaultdict(int)

    def add(
        self,
        op: Op,
        path: PathLike = "*",
        *,
        error: int | None = errno.EIO,
        nth: int | None = None,
        probability: float | None = None,
        when: When = "before",
        delay: Duration = 0,
        times: int | None = None,
    ) -> Fault:
        """Make operations of kind `op` raise the `tfenv.errors` class of the errno `error`.

        `path` is an `fnmatch` pattern, whose `*` crosses slashes, on the path as the caller spelled
        it: an atomic write's destination, or either side of a rename.

        The fault fires on every such call, or only on the `nth` from now, counting from 1, or with
        a seeded `probability`. With `times` it fires at most that often: on the first calls, on
        those from the `nth` on, or on those that `probability` picks.

        It fires `before` the effect, `after` it, or `partway`: when half of a write's bytes are
        written, or a renamed object is copied and not yet deleted; otherwise that is as `before`.
        There it first sleeps `delay` on the Env's clock. With `error=None` it only sleeps.

        The `fake_env` and `sim_env` fixtures fail a test whose fault never fired, unless the fault
        was removed, its `hits` was read, or it matched calls and chance spared them.

        To choose `op`:

        - `sync` includes `sync_dir`, `open` includes `lock_file`, and `stat` includes `file_info`.
          `close` applies only to writers, and `*` means all.
        - Small appends are buffered, so a `write` fault fires at the `flush`, `sync` or `close`
          that passes them on.
        - An object is published by `close`. Even an atomic write of one makes no `sync`.
        - A write with `if_version` takes effect at `close` on a store, and at `rename` locally.
          Fail that with `when="after"` to test a caller who cannot know the outcome.
        - On a store, `list_files` or a `**` pattern makes one `list` for each page, with the top of
          the tree as its path. Elsewhere it makes one for each directory, and `list_files` also
          makes a `stat` for each file.

        After a failed `sync`, the bytes can be read but are not durable. As on Linux, a later sync
        succeeds without saving them. No fault hits the removal of a failed atomic write's temporary
        file.

        Faults spare a backend that you register, but fire beneath a wrapper around one of the
        fake's. The fake retries nothing, so to test retries, wrap `env.get_file_system("s3")` in a
        `RetryingFileSystem` and register it. Each failed request is then repeated by itself.
        """
        _check_choice("op", op, get_args(Op))
        _check_choice("when", when, get_args(When))
        if error is not None and (type(error) is not int or error not in errno.errorcode):
            raise InvalidArgumentError(f"error must be an errno, such as errno.EIO, not {error!r}")
        delay_nanos = to_nanos(delay, "delay")
        most_hits = math.inf if times is None else whole_number(times, "times", at_least=1)
        pattern = to_text(path).removeprefix("file://")
        with self._lock:
            is_due = self._schedule(f"{op}/{when}/{pattern!a}", nth, probability, times)
            fault = Fault(self, op, pattern, error, when, delay_nanos, is_due, most_hits)
            fault._is_by_chance = probability is not None
            self._active += (fault,)
        return fault

    def _schedule(
        self, key: str, nth: int | None, probability: float | None, times: int | None
    ) -> Callable[[int], bool]:
        if nth is not None:
            whole_number(nth, "nth", at_least=1)
        if probability is None and times is not None:
            return lambda call: call >= (nth or 1)
        if probability is None:
            return lambda call: nth in (None, call)
        if nth is not None:
            raise InvalidArgumentError("A fault takes nth or probability, not both")
        if not isinstance(probability, int | float) or not 0 <= probability <= 1:
            raise InvalidArgumentError(f"probability must be from 0 to 1, not {probability!r}")
        # Each rule draws from its own stream, so adding one does not change when others fire.
        self._times_added[key] += 1
        draws = random.Random(f"{self._seed}/fault/{key}/{self._times_added[key]}")
        return lambda call: draws.random() < probability

    def _inject(
        self,
        op: str,
        paths: tuple[str, ...],
        effect: Callable[[], T],
        begin: Callable[[], Callable[[], T]] | None = None,
        release: Callable[[Any], object] | None = None,
    ) -> T:
        """Run an operation with its faults.

        An operation that has a middle also gives `begin`, which does the first half and returns
        the second. `release` frees a result that the caller will never get.
        """
        due = self._draw(op, paths)
        self._fire(due, "before", paths[0])
        if begin and any(fault._when == "partway" for fault in due):
            effect = begin()
        self._fire(due, "partway", paths[0])
        result = effect()
        try:
            self._fire(due, "after", paths[0])
        except BaseException:
            if release:
                release(result)
            raise
        return result

    def _draw(self, op: str, paths: tuple[str, ...]) -> list[Fault]:
        """Count one call, and return the faults that are due in it."""
        with self._lock:
            return [fault for fault in self._active if fault._fires_on(op, paths)]

    def _fire(self, due: list[Fault], when: When, path: str) -> None:
        """This is the one place where any fault fires."""
        for fault in [each for each in due if each._when == when]:
            with self._lock:
                if fault._hits >= fault._most_hits:  # Another thread has had the last one.
                    continue
                fault._hits += 1
            if fault._delay_nanos:
                self._clock.sleep_nanos(fault._delay_nanos)
            if fault._error is not None:
                error = from_errno(fault._error, path)
                if when == "after":
                    error._reply = LOST_REPLY
                self._has_raised = True
                raise error

    def _check_fired(self) -> None:
        __tracebackhide__ = True
        if unfired := [f for f in self._active if not (f._hits or f._may_stay_unfired)]:
            raise AssertionError(
                f"{' and '.join(map(repr, unfired))} never fired. Check the op, path and nth. If"
                " that is intended, assert that `hits` is 0, or call remove()"
            )


def _check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InvalidArgumentError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
