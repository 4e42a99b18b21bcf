"""What every recording offers its user, whichever producer made its journal."""

from __future__ import annotations

import abc
import contextlib
import copy
import inspect
import traceback
from collections.abc import Callable, Generator, Iterator, ValuesView
from typing import Any, Generic, TypeVar, cast, get_args

from tfenv._checks import whole_number
from tfenv.errors import FailedPreconditionError, InvalidArgumentError
from tfenv.testing._crash.causes import MOST_CAUSES_SHOWN, Findings, check_each
from tfenv.testing._crash.cuts import State
from tfenv.testing._crash.journal import Journal, Marked
from tfenv.testing._crash.once import Once
from tfenv.testing._crash.report import Report, shown
from tfenv.testing._crash.results import NOTHING, result_of
from tfenv.testing._crash.retelling import journal_for
from tfenv.testing._crash.sampling import Model, StateSampler
from tfenv.testing._source import Site, is_users

DEFAULT_LIMIT = 10_000
# A missing sync multiplies the states, so the worst bugs would take the longest to be reported.
_MOST_FAILURES = 200
_MOST_ERROR_LINES, _LONGEST_ERROR_LINE = 8, 300
_RETURNED_NONE = (
    "The check returned None as its result. To pass, return a true value, or use a `def` that"
    " returns no value in any branch"
)


class BaseState:
    """One thing that a power cut could leave.

    `str` says where the power was cut, which lines did the lost work, what was not synced, and
    which real filesystems can leave the state. `repr` gives the first of that in one line.
    """

    def __init__(self, report: Report) -> None:
        self._report = report
        self._trial: object = (
            None  # The cut may follow a trial, whose failed call then comes first.
        )

    @property
    def marks(self) -> tuple[Any, ...]:
        """The values given to `mark` before the cut, in order."""
        return self._report.marks

    @property
    def filesystems(self) -> tuple[str, ...]:
        """Those of "ext4", "xfs" and "btrfs" that can leave this state."""
        return self._report.filesystems

    def __str__(self) -> str:
        return f"{self._trial}\n" * bool(self._trial) + self._report.in_full()

    def __repr__(self) -> str:
        return f"{self._trial!r} " * bool(self._trial) + f"<{self._report.in_brief()}>"


StateT = TypeVar("StateT", bound=BaseState)


class BaseRecording(abc.ABC, Generic[StateT]):
    def __init__(self, seed: str, *, is_mostly_writes: bool = False) -> None:
        self._seed = seed
        self._is_mostly_writes = is_mostly_writes
        self._sampler: StateSampler | None = None

    def mark(self, value: object) -> None:
        """Note a promise, such as "step 3 is saved". States cut after this have it in `marks`.

        The value is not copied, so do not change it afterwards.
        """
        if not self._try_mark(value):
            raise FailedPreconditionError("mark() must be called inside the record() block")

    def crash_states(
        self, limit: int = DEFAULT_LIMIT, *, model: Model = "posix"
    ) -> Iterator[StateT]:
        """Yield what a power cut at any point could leave, each pair of disk and marks once.

        Call it after the block. States that a real filesystem can leave come first, and of those
        the plainest. If there are more than `limit`, these are a seeded sample from all the cuts.
        States are built one at a time, and a second loop over the same iterator is refused.

        - Under `"posix"`, unsynced work may be lost, torn or reordered, though a local rename stays
          atomic. A write is torn only one byte from either end, in the middle, and at up to eight
          4,096-byte boundaries. No state has two torn writes in one file.
        - `"ext4"`, `"xfs"` and `"btrfs"` yield only what that filesystem can leave with its default
          options, and `"linux"` what any of them can. Where one promises nothing, the stricter rule
          stands: ext4 starts to write a file that replaces another, but does not wait for it, so
          nothing is counted on there.
        - `"kill"` loses nothing that was written.

        Btrfs can keep only part of a file's rename. Until the old name's directory is synced, the
        file may have both names, or neither if it was moved again or another file took its unsynced
        old name. A file that the rename replaces may be gone before the new file is there, unless
        the new file was synced last, and so may an empty directory that is replaced. A write with
        `atomic=True` is safe from all of this.

        Synced bytes are never damaged, and no byte is garbage. A drive that lies about a flush, or
        spoils a sector's neighbours, is outside every model.
        """
        return Once(self._states(self._sample(limit, model).states()))

    def check(
        self,
        check: Callable[[StateT], object],
        *,
        limit: int = DEFAULT_LIMIT,
        model: Model = "posix",
    ) -> None:
        """Call `check(state)` on each of `crash_states`. Raise one `AssertionError` if any fail.

        A check fails by raising, or by returning a process that failed, any false value, a list,
        tuple or set that holds False, or a dict of booleans that does. None passes from a Python
        function that never returns a value, or whose name begins with `assert`. So
        `lambda state: verify(state)` passes if `verify` only asserts, whereas a None from
        `re.match` or `dict.get` fails. A check may also skip states with None, from the untouched
        start on, if it hands all the others to such a function.

        The error lists the causes, each reduced to the losses that matter, for which the check is
        called on further states. This stops once 200 states have failed, or at once if the
        untouched start does.
        """
        __tracebackhide__ = True
        self._check(check, self._sample(limit, model))

    @property
    def exhaustive(self) -> bool:
        """Whether the latest `crash_states` or `check`, run to its end, has every state.

        Five unsynced files at once exceed the default `limit`. It is also False if the search gives
        up among a great many orders that all lead to the same few states.
        """
        sampler = self._sampler or self._sample(DEFAULT_LIMIT, "posix")
        if sampler.is_exhaustive is None:
            sampler.is_exhaustive = copy.copy(sampler).settle()  # A loop may be using this one.
        return sampler.is_exhaustive

    def _sample(self, limit: int, model: Model) -> StateSampler:
        limit = whole_number(limit, "limit", at_least=1)
        if model not in get_args(Model):
            names = ", ".join(get_args(Model))
            raise InvalidArgumentError(f"model must be one of {names}, not {model!r}")
        if (journal := self._finished_journal()) is None:
            raise FailedPreconditionError("Crash states are known only after the record() block")
        self._sampler = StateSampler(
            journal_for(model, journal),
            limit,
            self._seed,
            model,
            is_mostly_writes=self._is_mostly_writes,
        )
        return self._sampler

    def _check(self, check: Callable[[StateT], object], sampler: StateSampler) -> None:
        __tracebackhide__ = True
        if not callable(check):
            raise InvalidArgumentError(f"check must be a function of a state, not {check!r}")
        due: list[State] = []
        presented = self._states(iter(lambda: due.pop() if due else None, None))
        seen: list[object] = []

        def try_out(state: State) -> Exception | None:
            due.append(state)
            verdict = verdict_of(check, next(presented))
            if isinstance(verdict, Exception):
                return verdict
            if verdict not in seen:
                seen.append(verdict)
            # If the start gave None, the other states will tell whether that is a way to skip.
            return AssertionError(_RETURNED_NONE) if verdict is None and seen[0] else None

        with contextlib.closing(cast(Generator[StateT, None, None], presented)):
            findings = check_each(sampler, try_out, most_failures=_MOST_FAILURES)
            next(presented, None)  # A producer may have more to say once a check has ended.
        if seen and seen[0] is None and (True in seen or not (NOTHING in seen or findings.causes)):
            raise AssertionError(f"The check fails on the untouched start:\n    {_RETURNED_NONE}")
        if findings.at_start:
            said = "\n".join(_said(findings.at_start))
            message = f"The check fails on the untouched start, so no cut was tried:\n{said}"
            raise AssertionError(message) from findings.at_start
        if findings.causes:
            raise AssertionError(_in_words(findings)) from findings.causes[0].verdict

    @abc.abstractmethod
    def _try_mark(self, value: object) -> bool:
        """Note a mark, or return False if the block has ended."""

    @abc.abstractmethod
    def _finished_journal(self) -> Journal | None:
        """Return the journal, or None while the block runs."""

    @abc.abstractmethod
    def _states(self, states: Iterator[State]) -> Iterator[StateT]:
        """Give each of the model's states the form that the user's check needs."""


def verdict_of(check: Callable[[StateT], object], state: StateT) -> object:
    """Return the exception that says why a check failed, or else True, None or `NOTHING`."""
    try:
        result = result_of(check, state)
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # They may hold the state's files open.
        return error
    except BaseException as error:
        error.add_note(str(state))
        raise
    if inspect.iscoroutine(result) or inspect.isgenerator(result) or type(result) in (map, filter):
        getattr(result, "close", bool)()
        raise InvalidArgumentError(
            "A check must be a plain function, or it would never run. Reduce a generator with"
            " all(), and run a coroutine with asyncio.run()"
        )
    if result is None or result is NOTHING:
        return result
    if _holds_false(result):
        return AssertionError(
            f"The check returned a {type(result).__name__} that holds False. If that is data and"
            f" no verdict, return nothing: {result!r}"
        )
    try:
        # A finished process is true whatever its status.
        passes = bool(result) and not getattr(result, "returncode", 0)
    except Exception as error:
        raise InvalidArgumentError(
            f"The check returned a {type(result).__name__} that is neither true nor false."
            " Reduce it, as with all(), or return nothing"
        ) from error
    return passes or AssertionError(f"The check returned {result!r}")


def _holds_false(result: object) -> bool:
    def is_boolean(value: object) -> bool:
        return type(value).__name__ in ("bool", "bool_")  # NumPy has its own.

    if isinstance(result, dict) and all(map(is_boolean, result.values())):
        result = result.values()
    is_a_series = isinstance(result, list | tuple | set | frozenset | ValuesView)
    return is_a_series and not all(filter(is_boolean, cast(list[object], result)))


def _in_words(findings: Findings[Exception]) -> str:
    paragraphs = [findings.summary()]
    for number, cause in enumerate(findings.causes[:MOST_CAUSES_SHOWN]):
        lines = [*findings.heading(number), "  The check failed:", *_said(cause.verdict)]
        paragraphs.append("\n".join(lines))
    if more := len(findings.causes[MOST_CAUSES_SHOWN:]):
        paragraphs.append(f"And {more} more causes.")
    return "\n\n".join(paragraphs)


def _said(error: Exception) -> list[str]:
    """Return the last of the user's lines that an error passed, and the start of its text."""
    frames = traceback.walk_tb(error.__traceback__)
    sites = [Site(f.f_code.co_filename, line) for f, line in frames]
    lines = [str(site) for site in sites if is_users(site.filename)][-1:]
    lines += f"{type(error).__name__}: {error}".removesuffix(": ").splitlines()[:_MOST_ERROR_LINES]
    return [f"    {shown(line[:_LONGEST_ERROR_LINE])}" for line in lines]


def check_saw_a_change(journal: Journal, remedy: str) -> None:
    """Work that went elsewhere would pass any check. Only a recovery may have nothing to do."""
    if all(isinstance(each.effect, Marked | None) for each in journal.operations):
        raise FailedPreconditionError(
            f"This recording saw no change, so it would test nothing. {remedy}"
        )
