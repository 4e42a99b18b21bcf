"""One `Env` for time, threads and files: the real machine in production, a fake in tests."""

from typing import TYPE_CHECKING

from tfenv import _old_pickles, errors
from tfenv._interrupts import import_whole
from tfenv.clock import Clock
from tfenv.env import Env, use_env

__all__ = ["Clock", "Env", "ThreadOptions", "errors", "use_env"]

_old_pickles.add_old_names()

if TYPE_CHECKING:
    from tfenv.threads import ThreadOptions
else:

    def __getattr__(name):
        # Scripts that only touch files do not pay for importing the thread machinery.
        if name == "ThreadOptions":
            import_whole("tfenv.threads")
            from tfenv.threads import ThreadOptions

            return ThreadOptions
        raise AttributeError(f"module 'tfenv' has no attribute {name!r}")
