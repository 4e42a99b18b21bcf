"""Stand-ins for SQLite, which writes and waits in C, out of the simulator's sight."""

import functools
import os
import re
from collections.abc import Callable
from typing import Any

from tfenv.errors import UnimplementedError
from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.active import current_scheduler
from tfenv.testing._sim.stand_ins.files import note_writer

__tracebackhide__ = True

_SQLITE_BUSY = 5
_EXECUTING = ("execute", "executemany", "executescript")
# SQLite counts only changes of rows.
_UNCOUNTED_WRITE = re.compile(
    r"(^|;)\s*(create|drop|alter)\s(?!temp)|user_version\s*=", re.IGNORECASE | re.MULTILINE
)
# Both are None in a Python that was built without SQLite.
_Connection, _Cursor = real.find("sqlite3", "Connection"), real.find("sqlite3", "Cursor")
_execute = _Cursor and _Cursor.execute


def table() -> dict[object, dict[str, object]]:
    methods = {_Connection: (*_EXECUTING, "backup", "commit", "__exit__"), _Cursor: _EXECUTING}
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
            result = original(target, *args, **kwargs)
        except Exception as error:  # A lock's holder cannot run while another thread waits in C.
            is_busy = getattr(error, "sqlite_errorcode", None) == _SQLITE_BUSY
            users = sum(task.uses_sqlite for task in scheduler.tasks.values())
            if not (is_busy and users > 1 and _ask(target, "pragma busy_timeout")[0][0]):
                raise
            refusal = UnimplementedError(
                "The simulator cannot wait for a lock of SQLite's that another of its threads may"
                " hold; put a threading.Lock around each transaction, or connect with timeout=0"
            )
            scheduler.fail(refusal)  # The program may catch any error, and try again.
            raise refusal from error
        if scheduler.running.host:
            _note_writes(original.__name__, target, *args, *kwargs.values())
        return result

    return stand_in


def _note_writes(method: str, target: Any, first: Any = None, *rest: Any) -> None:
    written = first if method == "backup" else _connection_of(target)
    is_uncounted = method == "backup" or (isinstance(first, str) and _UNCOUNTED_WRITE.search(first))
    if is_uncounted or written.total_changes:
        for _, _, path in _ask(written, "pragma database_list"):
            note_writer(os.fsdecode(path))


def _connection_of(target: Any) -> Any:
    return target.connection if isinstance(target, _Cursor) else target


def _ask(target: Any, pragma: str) -> Any:
    return _execute(_Cursor(_connection_of(target)), pragma).fetchall()
