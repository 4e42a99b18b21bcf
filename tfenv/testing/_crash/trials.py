"""Failing each call in turn: which calls there are, which one is due, and what a trial tells.

The work is run once untouched, to list its calls. A call is known in the next run by its name, its
paths, and how many like it came before, so threads may take their turns in another order.
"""

from __future__ import annotations

import collections
import contextlib
import errno
import inspect
import os
import random
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar, cast

from tfenv._checks import whole_number
from tfenv.errors import FailedPreconditionError, InvalidArgumentError
from tfenv.testing._crash.once import Once
from tfenv.testing._crash.recording import DEFAULT_LIMIT, BaseRecording, StateT
from tfenv.testing._crash.report import shown
from tfenv.testing._crash.sampling import Model
from tfenv.testing._source import Origin

DEFAULT_TRIALS = 1000
DEFAULT_SECONDS = 60
_ATTEMPTS_TO_REACH = 5
_MOST_CALLS_SHOWN = 5

T = TypeVar("T")


class Call(NamedTuple):
    """The `nth` call with this name and these paths."""

    name: str
    paths: tuple[str, ...]
    nth: int

    def __str__(self) -> str:
        which = f" number {self.nth}" * (self.nth > 1)
        return f"{self.name}{which} of {' to '.join(map(repr, self.paths))}"


class Failure(NamedTuple):
    """What to do to one call. If it `loses_reply`, the call has its effect first.

    A write that `stops_short` stores only its first bytes, and returns their count with no error.
    """

    call: Call
    error: int
    origin: Origin | None
    loses_reply: bool = False
    stops_short: bool = False

    def lines(self) -> list[str]:
        how = "took effect, but its reply was lost" if self.loses_reply else "failed"
        error = f"{errno.errorcode[self.error]} ({os.strerror(self.error)})"
        what = "stopped short, as on a full disk" if self.stops_short else f"{how} with {error}"
        return [f"The {self.call} {what}", *[f"  {self.origin}"] * bool(self.origin)]


class Counter:
    """Names the calls of one run, by the paths of the `earlier` calls of the untouched run."""

    def __init__(self, earlier: _Paths | None = None) -> None:
        self._earlier = earlier or {}
        self._counts: collections.Counter[tuple[str, tuple[str, ...]]] = collections.Counter()
        self._aliases: dict[str, str] = {}
        self._taken: set[str] = set()

    def next(self, name: str, paths: Sequence[str]) -> Call:
        """Return what a call is known as. It is not counted until `count`."""
        known = tuple([self._known_as(path, name) for path in paths])
        return Call(name, known, self._counts[name, known] + 1)

    def count(self, call: Call) -> None:
        self._counts[call.name, call.paths] = call.nth

    def _known_as(self, path: str, name: str) -> str:
        """A new name, such as a temporary file's, stands for the likeliest one not yet met."""
        if path not in self._aliases:
            parent, slash, last = path.rpartition("/")
            parent = (self._known_as(parent, name) if slash else "") + slash
            siblings, known = self._earlier.get(parent, {}), parent + last
            if last and known not in siblings:
                words = {*re.findall(r"\w+|\W", last)}
                known = max(
                    (p for p, first in siblings.items() if first == name and p not in self._taken),
                    key=lambda p: len(words.intersection(re.findall(r"\w+|\W", p[len(parent) :]))),
                    default=known,
                )
            self._aliases[path] = known
            self._taken.add(known)
        return self._aliases[path]


_Paths = dict[str, dict[str, str]]  # Under each directory: its paths, and the first call on each.


class Plan:
    """The failures to try: all that are `possible`, or a seeded sample with each kind in it."""

    def __init__(self, possible: list[Failure], limit: int) -> None:
        self.possible = len(possible)
        self._paths: _Paths = collections.defaultdict(dict)
        kinds = collections.defaultdict(list)
        for number, failure in enumerate(possible):
            how = failure.loses_reply, failure.stops_short
            kinds[failure.call.name, failure.origin, how].append(number)
            for path in failure.call.paths:
                while path:
                    parent, slash, _ = path.rpartition("/")
                    self._paths[parent + slash].setdefault(path, failure.call.name)
                    path = parent
        ends = [numbers[at] for at in (0, -1) for numbers in kinds.values()]
        others = random.Random("trials").sample(range(len(possible)), min(limit, len(possible)))
        chosen = [*dict.fromkeys([*ends, *others])][:limit]
        self.failures = [possible[number] for number in sorted(chosen)]

    def trials(self, attempt: Callable[[Failure, Counter], T | None]) -> Iterator[T]:
        """`attempt` returns None if the work never made the call. That is raised at the end."""
        missed = []
        for failure in self.failures:
            tries = (attempt(failure, Counter(self._paths)) for _ in range(_ATTEMPTS_TO_REACH))
            if (trial := next(filter(None, tries), None)) is None:
                missed.append(failure)
            else:
                yield trial
        if missed:
            listed = [f"  the {f.call}, {f.origin or 'line unknown'}" for f in missed]
            raise FailedPreconditionError(
                f"{len(missed)} of {len(self.failures)} calls were never made again, so they were"
                " not tested. The work must make the same calls each time it is run:\n"
                + "\n".join(map(shown, listed[:_MOST_CALLS_SHOWN]))
            )


class BaseTrial(Generic[StateT]):
    """One run of the work in which one call failed. `str` names the call and the user's line."""

    def __init__(
        self, failure: Failure, error: BaseException | None, recording: BaseRecording[StateT]
    ) -> None:
        self._failure, self._error, self._recording = failure, error, recording

    @property
    def error(self) -> BaseException | None:
        """What the work raised, or None if it returned."""
        return self._error

    def crash_states(
        self, limit: int = DEFAULT_LIMIT, *, model: Model = "posix"
    ) -> Iterator[StateT]:
        """Yield what a power cut could leave just after the work ended, as a recording does."""
        if journal := self._recording._finished_journal():
            journal.is_cut_only_at_end = True
        return Once(self._prefaced(self._recording.crash_states(limit, model=model)))

    def __str__(self) -> str:
        ending = f"raised {_in_words(self._error)}" if self._error else "returned"
        return "\n".join(map(shown, [*self._failure.lines(), f"The work then {ending}"]))

    def __repr__(self) -> str:
        origin = self._failure.origin
        at = f" ({origin.brief()})" if origin else ""
        ending = f"raised {type(self._error).__name__}" if self._error else "returned"
        return shown(f"<t{self._failure.lines()[0][1:]}{at}; the work {ending}>")

    def _prefaced(self, states: Iterator[StateT]) -> Iterator[StateT]:
        with contextlib.closing(cast(Generator[StateT, None, None], states)):
            for state in states:
                state._trial = self
                yield state


def check_arguments(work: object, limit: int, timeout: float) -> None:
    whole_number(limit, "limit", at_least=1)
    if not callable(work):
        raise InvalidArgumentError(f"work must be a function, not {work!r}")
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise InvalidArgumentError(f"timeout must be a number of seconds above 0, not {timeout!r}")


def check_has_run(result: object) -> None:
    if inspect.iscoroutine(result) or inspect.isgenerator(result):
        result.close()
        raise InvalidArgumentError("The work must be a plain function, or it would never run")


def check_untouched_run(error: BaseException | None, calls: int, remedy: str) -> None:
    if error:
        message = f"The work fails even when no call does, with {shown(_in_words(error))}"
        raise FailedPreconditionError(message) from error
    if not calls:
        raise FailedPreconditionError(f"The work made no call that could be failed. {remedy}")


def mishap(failure: Failure | None, what: str) -> Exception:
    """Return the error for work that hung or crashed, which no check of its files could excuse."""
    if not failure:
        return FailedPreconditionError(f"The work {what}, though no call had failed")
    return AssertionError("\n".join(map(shown, [*failure.lines(), f"The work then {what}"])))


def _in_words(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}".removesuffix(": ")
