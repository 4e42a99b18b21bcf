"""Stand-ins for `time` and `datetime`."""

import contextlib
import datetime
import functools
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from tfenv.clock import NANOS_PER_SECOND
from tfenv.errors import UnimplementedError
from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.active import current_scheduler
from tfenv.testing._sim.core.scheduler import Scheduler
from tfenv.testing._sim.core.steps import Action, Wait
from tfenv.testing._sim.core.virtual_time import VirtualTime
from tfenv.testing._sim.stand_ins import built_ins, real_waits
from tfenv.testing._sim.stand_ins.callers import find_caller, scheduler_for_time
from tfenv.testing._sim.stand_ins.locks import deadline_of

__tracebackhide__ = True

_READINGS: dict[str, Callable[[VirtualTime], float]] = {
    "time": VirtualTime.wall_seconds,
    "time_ns": VirtualTime.wall_nanos,
    "monotonic": VirtualTime.monotonic_seconds,
    "monotonic_ns": lambda time: time.monotonic_nanos,
    "perf_counter": VirtualTime.monotonic_seconds,
    "perf_counter_ns": lambda time: time.monotonic_nanos,
}
_CLOCK_NAMES = {value: name for name, value in vars(time).items() if name.startswith("CLOCK_")}


def for_time_module() -> dict[str, object]:
    written_out = (sleep, clock_gettime, clock_gettime_ns, get_clock_info, asctime, strftime)
    functions: dict[str, Any] = {function.__name__: function for function in written_out}
    functions |= {name: functools.partial(_read, name) for name in _READINGS}
    functions |= {n: functools.partial(_convert, n) for n in ("gmtime", "localtime", "ctime")}
    return built_ins.for_module(time, **functions)


@contextlib.contextmanager
def uuid_times_apart() -> Iterator[None]:
    """`uuid` never lets its time go back, so it must not carry one into the block, or out."""
    latest = {name: value for name, value in vars(uuid).items() if name.startswith("_last_time")}
    vars(uuid).update(dict.fromkeys(latest))
    try:
        yield
    finally:
        vars(uuid).update(latest)


def sleep(seconds: float, /) -> None:
    scheduler = scheduler_for_time()
    if scheduler and not seconds < 0:
        scheduler.wait(Wait(Action.SLEEP, None, deadline_of(scheduler, seconds)))
    elif (scheduler := current_scheduler()) and _is_awaiting_a_process(scheduler):
        real_waits.wait(scheduler, bool, seconds)
    else:
        real_waits.timed(real.time.sleep, seconds)


def _is_awaiting_a_process(scheduler: Scheduler) -> bool:
    """`Popen.wait` polls when it has a timeout, and the process may need the other threads."""
    return not scheduler.may_block() and find_caller().f_globals.get("__name__") == "subprocess"


def clock_gettime(clock_id: int, /) -> Any:
    nanos = _read_clock(clock_id)
    return real.time.clock_gettime(clock_id) if nanos is None else nanos / NANOS_PER_SECOND


def clock_gettime_ns(clock_id: int, /) -> Any:
    nanos = _read_clock(clock_id)
    return real.time.clock_gettime_ns(clock_id) if nanos is None else nanos


def get_clock_info(name: str, /) -> Any:
    info = real.time.get_clock_info(name)
    if scheduler_for_time() and name == "monotonic":
        # asyncio adds the resolution to the time. After months, a nanosecond would be lost in
        # rounding, and a timer that is due would never seem so.
        info.resolution = 1e-6
    return info


def asctime(*moment: object) -> Any:
    return real.time.asctime(*moment or [_convert("localtime")])


def strftime(pattern: str, /, *moment: object) -> Any:
    return real.time.strftime(pattern, *moment or [_convert("localtime")])


def datetime_now(cls: Any, tz: datetime.tzinfo | None = None) -> Any:
    if (seconds := _wall_seconds_for_datetime()) is None:
        return real.datetime.now(cls, tz)
    return real.datetime.fromtimestamp(cls, seconds, tz)


def datetime_utcnow(cls: Any) -> Any:
    return datetime_now(cls, datetime.UTC).replace(tzinfo=None)


def date_today(cls: Any) -> Any:
    seconds = _wall_seconds_for_datetime()
    return real.date.today(cls) if seconds is None else cls.fromtimestamp(seconds)


def _time(scheduler: Scheduler) -> VirtualTime:
    """Return the time as the running thread's host has it, to be read at once."""
    hatch = getattr(sys.modules.get("time_machine"), "escape_hatch", None)
    if hatch and hatch.is_travelling():  # It changes the real clock, which is not read here.
        raise UnimplementedError(
            "The simulator's clock cannot travel with time-machine; pass now= to simulate or to"
            " @pytest.mark.tfenv, or exempt the test with @pytest.mark.tfenv(simulate=False)"
        )
    if (host := scheduler.running.host) is None:
        return scheduler.time
    local = object.__new__(VirtualTime)
    vars(local).update(vars(scheduler.time), wall_offset_nanos=host.wall_offset_nanos)
    return local


def _read(name: str) -> Any:
    scheduler = scheduler_for_time(reads_clock=True)
    return getattr(real.time, name)() if scheduler is None else _READINGS[name](_time(scheduler))


def _convert(name: str, seconds: float | None = None, /) -> Any:
    """Call a function of `time` that takes seconds, whose default is now."""
    if seconds is None and (scheduler := scheduler_for_time()):
        seconds = _time(scheduler).wall_seconds()
    return getattr(real.time, name)(seconds)


def _read_clock(clock_id: int) -> int | None:
    scheduler, name = scheduler_for_time(reads_clock=True), _CLOCK_NAMES.get(clock_id)
    if scheduler and name in ("CLOCK_REALTIME", "CLOCK_TAI"):
        return _time(scheduler).wall_nanos()
    if scheduler and name in ("CLOCK_MONOTONIC", "CLOCK_MONOTONIC_RAW", "CLOCK_BOOTTIME"):
        return scheduler.time.monotonic_nanos
    return None


def _wall_seconds_for_datetime() -> float | None:
    """Return virtual time rounded down to a microsecond, as `datetime.now` rounds, or None."""
    scheduler = scheduler_for_time(reads_clock=True)
    return None if scheduler is None else _time(scheduler).wall_nanos() // 1000 / 1_000_000
