"""Stand-ins that refuse a wait for SQLite's lock, whose holder cannot run during that wait."""

import functools
from collections.abc import Callable
from typing import Any

from tfenv.errors import UnimplementedError
from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.active import current_scheduler

__tracebackhide__ = True

_SQLITE_BUSY = 5
_EXECUTING = ("execute", "executemany", "executescript")
# Both are None in a Python that was built without SQLite.
_Connection, _Cursor = real.find("sqlite3", "Connection"), real.find("sqlite3", "Cursor")
_execute = _Cursor and _Cursor.execute


def table() -> dict[object, dict[str, object]]:
    methods = {_Connection: (*_EXECUTING, "commit", "__exit__"), _Cursor: _EXECUTING}
    return {
        kind: {name: _checked(getattr(kind, name)) for name in names}
        for kind, names in methods.items()
        if kind
    }


def _checked(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def stand_in(target: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (scheduler := current_scheduler()) is None:
            return original(target, *args, **kwargs)
        scheduler.running.uses_sqlite = True
        try:
            return original(target, *args, **kwargs)
        except Exception as error:
            is_busy = getattr(error, "sqlite_errorcode", None) == _SQLITE_BUSY
            users = sum(task.uses_sqlite for task in scheduler.tasks.values())
            if not (is_busy and users > 1 and _has_a_timeout(target)):
                raise
            refusal = UnimplementedError(
                "The simulator cannot wait for a lock of SQLite's that another of its threads may"
                " hold; put a threading.Lock around each transaction, or connect with timeout=0"
            )
            scheduler.fail(refusal)  # The program may catch any error, and try again.
            raise refusal from error

    return stand_in


def _has_a_timeout(target: Any) -> bool:
    cursor = _Cursor(target.connection if isinstance(target, _Cursor) else target)
    return bool(_execute(cursor, "pragma busy_timeout").fetchone()[0])
