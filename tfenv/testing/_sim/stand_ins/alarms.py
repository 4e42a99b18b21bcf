"""Stand-ins for `signal.alarm` and for `setitimer` with `ITIMER_REAL`."""

import math
import operator
import signal
from typing import Any

from tfenv.clock import NANOS_PER_SECOND
from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.active import active
from tfenv.testing._sim.core.alarm import Setting
from tfenv.testing._sim.core.scheduler import Scheduler
from tfenv.testing._sim.stand_ins.callers import scheduler_for_time
from tfenv.testing._sim.stand_ins.locks import deadline_of

__tracebackhide__ = True


def alarm(seconds: int, /) -> Any:
    if scheduler_for_time() is None:
        return real.alarm(seconds)
    return math.ceil(setitimer(signal.ITIMER_REAL, max(operator.index(seconds), 0))[0])


def getitimer(which: int, /) -> Any:
    scheduler = scheduler_for_time()
    if scheduler is None or which != signal.ITIMER_REAL:
        return real.getitimer(which)
    if (pending := scheduler.alarm.setting) is None:
        return 0.0, 0.0
    nanos_left = pending.deadline_nanos - scheduler.time.monotonic_nanos
    return nanos_left / NANOS_PER_SECOND, pending.interval_seconds


def setitimer(which: int, seconds: float, interval: float = 0.0, /) -> Any:
    scheduler = scheduler_for_time()
    if scheduler is None or which != signal.ITIMER_REAL or seconds < 0 or interval < 0:
        return real.setitimer(which, seconds, interval)
    previous = getitimer(which)
    _set(scheduler, seconds, float(interval))
    return previous


def _set(scheduler: Scheduler, seconds: float, interval: float) -> None:
    def ring() -> None:
        if scheduler.alarm.setting is pending:
            _set(scheduler, interval, interval)
            scheduler.ring_alarm()

    previous, scheduler.alarm.setting = scheduler.alarm.setting, None
    if previous:
        previous.cancel()
    if seconds and not scheduler.ending:
        assert scheduler.clock is not None
        active.run.watchdog.share_the_gil()
        deadline_nanos = deadline_of(scheduler, seconds)
        scheduler.running.no_preempt_depth += 1
        try:
            cancel = scheduler.clock.call_at(deadline_nanos, ring)
            scheduler.alarm.setting = pending = Setting(deadline_nanos, interval, cancel)
        finally:
            scheduler.running.no_preempt_depth -= 1
