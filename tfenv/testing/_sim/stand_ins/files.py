"""Stand-ins that put the times of real files on the block's clock."""

import functools
import os
import posix
import stat
from collections.abc import Callable
from typing import Any

from tfenv.clock import NANOS_PER_SECOND
from tfenv.errors import UnimplementedError
from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.active import current_scheduler
from tfenv.testing._sim.core.scheduler import Scheduler
from tfenv.testing._sim.stand_ins.callers import find_caller, is_on_real_time

__tracebackhide__ = True

_TIMES = {stat.ST_ATIME: "st_atime", stat.ST_MTIME: "st_mtime", stat.ST_CTIME: "st_ctime"}
_CHANGES = "chmod ftruncate link mkdir remove rename replace rmdir symlink truncate unlink"
_ROUNDING_NANOS = 1000  # A time in seconds, as a float, is no more exact.
_MAKES_VERSIONS = "tfenv.fs._local.versions"
# This code compares stamps with stamps, or copies them, and what it keeps outlasts the block.
_WANT_STAMPS = frozenset(
    {
        *("_frozen_importlib_external", "importlib._bootstrap_external", "zipimport"),
        *("_pytest.assertion.rewrite", "filecmp", "linecache", "shutil"),
        *("tfenv.fs._local.copying", _MAKES_VERSIONS, "tfenv.fs._transfer.disks"),
    }
)
_REPORTS_A_TIME = "local_file_info"  # This one function of those modules hands the time on.


def for_statuses() -> dict[str, object]:
    """Return the stand-ins for the members of `os.stat_result`, whichever call has made it."""
    stand_ins: dict[str, object] = {"__getitem__": _item, "__iter__": _items}
    for name in _TIMES.values():
        stand_ins[name] = property(functools.partial(_seconds, name))
        stand_ins[f"{name}_ns"] = property(functools.partial(_nanos, name))
    return stand_ins


def for_changes() -> dict[object, Callable[..., Any]]:
    """Return the stand-ins by their originals, which keep their names: `os` has sets of them."""
    originals = [real.built_in(posix, name) for name in _CHANGES.split()]
    stand_ins: dict[object, Callable[..., Any]] = {
        each: functools.partial(_change, real.hidden(each)) for each in originals
    }
    return stand_ins | {
        real.built_in(real.io, "open"): _open_file,
        real.built_in(posix, "open"): _open_descriptor,
        real.built_in(posix, "utime"): _utime,
    }


def check_bytecode(data: bytes, source_seconds: int, *rest: Any) -> None:
    """Bytecode knows its source by the size and the real second, and a block fits hours in one."""
    if (scheduler := current_scheduler()) and scheduler.time.files.may_hide_a_jump(source_seconds):
        raise ImportError("the source may have changed")  # The import then compiles it again.
    real.check_bytecode(data, source_seconds, *rest)


def note_change(*names: tuple[Any, int | None]) -> None:
    """Each name comes with the descriptor of its folder, if the call has one."""
    # The files that an import writes are of no interest, and must not make jumps slower.
    if (scheduler := current_scheduler()) and not scheduler.running.no_preempt_depth:
        scheduler.time.note_reading()
        scheduler.time.files.note_change(scheduler.time.wall_nanos())
        for name, folder in names:
            if isinstance(name, str | bytes | os.PathLike):
                scheduler.unsimulated(scheduler.outside.rewrites.note_change, name, folder)


def _change(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    source = args[0] if args else kwargs.get("path", kwargs.get("src"))
    target = args[1] if args[1:] else kwargs.get("dst")
    folder = kwargs.get("dir_fd")
    note_change(
        (source, kwargs.get("src_dir_fd", folder)), (target, kwargs.get("dst_dir_fd", folder))
    )
    result = original(*args, **kwargs)
    if isinstance(target, str | bytes | os.PathLike) and not kwargs.get("dst_dir_fd", folder):
        note_writer(os.fsdecode(target))
    return result


def note_writer(path: str) -> None:
    """Tell the running thread's host, if it has one, that it writes this file."""
    scheduler = current_scheduler()
    if scheduler and (host := scheduler.running.host) and not scheduler.running.no_preempt_depth:
        scheduler.unsimulated(host.note_real_file, path)


def _open_file(*args: Any, **kwargs: Any) -> Any:
    mode = args[1] if args[1:] else kwargs.get("mode")
    if not (isinstance(mode, str) and mode.strip("rbt")):
        return real.open_file(*args, **kwargs)
    note_change((args[0] if args else kwargs.get("file"), None))
    file = real.open_file(*args, **kwargs)
    note_writer(f"/proc/self/fd/{file.fileno()}")
    return file


def _open_descriptor(*args: Any, **kwargs: Any) -> Any:
    flags = args[1] if args[1:] else kwargs.get("flags")
    if not (isinstance(flags, int) and flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)):
        return real.open_descriptor(*args, **kwargs)
    note_change((args[0] if args else kwargs.get("path"), kwargs.get("dir_fd")))
    descriptor = real.open_descriptor(*args, **kwargs)
    note_writer(f"/proc/self/fd/{descriptor}")
    return descriptor


def _utime(path: Any, times: Any = None, **options: Any) -> None:
    note_change((path, options.get("dir_fd")))
    real.utime(path, times, **options)
    if not ((options.pop("ns", None) or times) and (scheduler := _scheduler_of_caller())):
        return
    status = os.stat(path, **options)  # The disk may have rounded the times.
    atime, mtime = _stamp("st_atime", status), _stamp("st_mtime", status)
    scheduler.time.files.keep(atime, atime)
    # A process must see a file that is given the present time as new, as it does after a write.
    if 0 <= scheduler.time.wall_nanos() + _ROUNDING_NANOS - mtime < NANOS_PER_SECOND:
        real.utime(path, ns=(atime, real.time.time_ns()), **options)
        status = os.stat(path, **options)
    scheduler.time.files.keep(_stamp("st_mtime", status), mtime)


def _scheduler_of_caller() -> Scheduler | None:
    if (scheduler := current_scheduler()) is None or is_on_real_time(caller := find_caller()):
        return None
    wants_stamps = caller.f_globals.get("__name__") in _WANT_STAMPS
    return None if wants_stamps and caller.f_code.co_name != _REPORTS_A_TIME else scheduler


def _stamp(name: str, status: os.stat_result) -> Any:
    """Return None for a status that a program has made up from whole seconds."""
    return getattr(real.Status, f"{name}_ns").__get__(status)


def _nanos(name: str, status: os.stat_result) -> Any:
    stamp = _stamp(name, status)
    if stamp is None or (scheduler := current_scheduler()) is None:
        return stamp
    unmoved = scheduler.outside.rewrites.unmoved(status, stamp)
    if _scheduler_of_caller() is None:
        # A move is no change of the file, which keeps its version.
        return unmoved if find_caller().f_globals.get("__name__") == _MAKES_VERSIONS else stamp
    if (nanos := scheduler.unsimulated(scheduler.time.files.wall_nanos_of, unmoved)) is None:
        refusal = UnimplementedError(
            "The simulator cannot tell whether this real file changed before a jump of the clock or"
            " after it. Keep the file on the Env's disk, or open it inside the simulation and read"
            " its time once before the clock jumps"
        )
        scheduler.fail(refusal)  # The program may take any OSError for a missing file.
        raise refusal
    return nanos


def _seconds(name: str, status: os.stat_result) -> Any:
    if (nanos := _nanos(name, status)) == _stamp(name, status):
        return getattr(real.Status, name).__get__(status)
    return nanos / NANOS_PER_SECOND


def _item(status: os.stat_result, index: Any) -> Any:
    value, places = real.Status.__getitem__(status, index), range(len(status))[index]
    if isinstance(places, range):
        return tuple(_item(status, each) for each in places)
    nanos = _nanos(_TIMES[places], status) if places in _TIMES else None
    return value if nanos is None else nanos // NANOS_PER_SECOND


def _items(status: os.stat_result) -> Any:
    return iter(_item(status, slice(None)))
