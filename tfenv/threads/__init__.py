"""Threads, pools and timers. An `Env` makes them; these are their types."""

from tfenv.threads._options import ThreadOptions
from tfenv.threads._pool import ThreadPool
from tfenv.threads._thread import Thread
from tfenv.threads._thread import start_thread as start_thread
from tfenv.threads._timer import Timer
from tfenv.threads._timer import schedule_after as schedule_after
from tfenv.threads._timer import schedule_every as schedule_every

__all__ = ["Thread", "ThreadOptions", "ThreadPool", "Timer"]
