"""Threads, pools and timers. An `Env` makes them; these are their types."""

import sys

from tfenv.threads._options import ThreadOptions
from tfenv.threads._pool import ThreadPool
from tfenv.threads._thread import Thread
from tfenv.threads._thread import start_thread as start_thread
from tfenv.threads._timer import Timer
from tfenv.threads._timer import schedule_after as schedule_after
from tfenv.threads._timer import schedule_every as schedule_every

__all__ = ["Thread", "ThreadOptions", "ThreadPool", "Timer"]

# Pickles from release 1.0.0 look for `PoolShutDownError` under its module's former name.
sys.modules[f"{__name__}._crew"] = sys.modules[f"{__name__}._workers"]
