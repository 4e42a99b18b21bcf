"""Stand-ins for `time` and `datetime`."""

from __future__ import annotations

import datetime
import time as time_module
from typing import Any

from tfenv.clock import NANOS_PER_SECOND
from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.task import Action, Task, Wait
from tfenv.testing._sim.stand_ins.callers import task_for_time
from tfenv.testing._sim.stand_ins.locks import deadline_of

__tracebackhide__ = True


def _clock_ids(*names: str) -> set[int]:
    return {getattr(time_module, name) for name in names if hasattr(time_module, name)}


_WALL_CLOCKS = _clock_ids("CLOCK_REALTIME", "CLOCK_TAI")
_MONOTONIC_CLOCKS = _clock_ids("CLOCK_MONOTONIC", "CLOCK_MONOTONIC_RAW", "CLOCK_BOOTTIME")


def sleep(seconds: float, /) -> None:
    task = task_for_time()
    if task is None or seconds < 0:
        real.time.sleep(seconds)
    else:
        task.scheduler.wait(task, Wait(Action.SLEEP, None, deadline_of(task, seconds)))


def time() -> Any:
    task = task_for_time()
    return real.time.time() if task is None else _wall_seconds(task)


def time_ns() -> Any:
    task = task_for_time()
    return real.time.time_ns() if task is None else task.scheduler.time.wall_nanos()


def monotonic() -> Any:
    task = task_for_time()
    return real.time.monotonic() if task is None else task.scheduler.time.monotonic_seconds()


def monotonic_ns() -> Any:
    task = task_for_time()
    return real.time.monotonic_ns() if task is None else task.scheduler.time.monotonic_nanos


def perf_counter() -> Any:
    task = task_for_time()
    return real.time.perf_counter() if task is None else task.scheduler.time.monotonic_seconds()


def perf_counter_ns() -> Any:
    task = task_for_time()
    return real.time.perf_counter_ns() if task is None else task.scheduler.time.monotonic_nanos


def clock_gettime(clock_id: int, /) -> Any:
    nanos = _read_clock(task_for_time(), clock_id)
    return real.time.clock_gettime(clock_id) if nanos is None else nanos / NANOS_PER_SECOND


def clock_gettime_ns(clock_id: int, /) -> Any:
    nanos = _read_clock(task_for_time(), clock_id)
    return real.time.clock_gettime_ns(clock_id) if nanos is None else nanos


def get_clock_info(name: str, /) -> Any:
    info = real.time.get_clock_info(name)
    if task_for_time() and name == "monotonic":
        # asyncio adds this to the time. After months, a nanosecond would be lost in rounding,
        # and a timer that is due would never seem so.
        info.resolution = 1e-6
    return info


def gmtime(seconds: float | None = None, /) -> Any:
    return real.time.gmtime(_or_now(task_for_time(), seconds))


def localtime(seconds: float | None = None, /) -> Any:
    return real.time.localtime(_or_now(task_for_time(), seconds))


def ctime(seconds: float | None = None, /) -> Any:
    return real.time.ctime(_or_now(task_for_time(), seconds))


def asctime(*moment: object) -> Any:
    return real.time.asctime(*moment or [real.time.localtime(_or_now(task_for_time(), None))])


def strftime(pattern: str, /, *moment: object) -> Any:
    moment = moment or (real.time.localtime(_or_now(task_for_time(), None)),)
    return real.time.strftime(pattern, *moment)


def datetime_now(cls: Any, tz: datetime.tzinfo | None = None) -> Any:
    task = task_for_time()
    if task is None:
        return real.datetime.now(cls, tz)
    return real.datetime.fromtimestamp(cls, _wall_whole_micros(task), tz)


def datetime_utcnow(cls: Any) -> Any:
    task = task_for_time()
    if task is None:
        return real.datetime.now(cls, datetime.UTC).replace(tzinfo=None)
    moment = real.datetime.fromtimestamp(cls, _wall_whole_micros(task), datetime.UTC)
    return moment.replace(tzinfo=None)


def date_today(cls: Any) -> Any:
    task = task_for_time()
    return real.date.today(cls) if task is None else cls.fromtimestamp(_wall_whole_micros(task))


def _wall_seconds(task: Task) -> float:
    return task.scheduler.time.wall_nanos() / NANOS_PER_SECOND


def _wall_whole_micros(task: Task) -> float:
    """Return seconds, rounded down to a microsecond as `datetime.now` does."""
    return task.scheduler.time.wall_nanos() // 1000 / 1_000_000


def _or_now(task: Task | None, seconds: float | None) -> float | None:
    return _wall_seconds(task) if seconds is None and task is not None else seconds


def _read_clock(task: Task | None, clock_id: int) -> int | None:
    if task is not None and clock_id in _WALL_CLOCKS:
        return task.scheduler.time.wall_nanos()
    if task is not None and clock_id in _MONOTONIC_CLOCKS:
        return task.scheduler.time.monotonic_nanos
    return None
