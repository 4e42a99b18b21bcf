"""Small recipes over a `FileSystem`: renames, locks, temporary files and type queries."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

from tfenv.clock import Clock, Duration, to_nanos
from tfenv.errors import DeadlineExceededError, InvalidArgumentError, NotFoundError, from_errno
from tfenv.fs import _paths
from tfenv.fs._interface import FileSystem
from tfenv.fs._ops import copies
from tfenv.fs._ops.atomic import follow_links
from tfenv.fs._ops.trees import ABSENT

if TYPE_CHECKING:
    from tfenv.host import Host

T = TypeVar("T")

_FIRST_POLL_NANOS = 1_000_000
_LONGEST_POLL_NANOS = 50_000_000


def rename(src_fs: FileSystem, src: str, dst_fs: FileSystem, dst: str, *, overwrite: bool) -> None:
    if src_fs is not dst_fs:
        raise from_errno(errno.EXDEV, src, "A rename cannot cross filesystems; use copy_file")
    src_fs.rename_file(src, dst, overwrite=overwrite)


@contextlib.contextmanager
def locked(fs: FileSystem, path: str, clock: Clock, timeout: Duration | None) -> Iterator[None]:
    deadline = clock.monotonic_nanos() + to_nanos(timeout or 0, "timeout")
    pause = _FIRST_POLL_NANOS
    while (unlock := fs.lock(path, blocking=timeout is None)) is None:
        left = deadline - clock.monotonic_nanos()
        if left <= 0:
            raise DeadlineExceededError(f"Still locked after {timeout} s", filename=path)
        clock.sleep_nanos(min(pause, left))
        pause = min(2 * pause, _LONGEST_POLL_NANOS)
    try:
        yield
    finally:
        unlock()


def temp_directories(fs: FileSystem, host: Host) -> list[str]:
    return [path for path in host.temp_directory_candidates() if fs._is_writable_dir(path)]


def create_temp_file(fs: FileSystem, host: Host, suffix: str) -> str:
    if "/" in _paths.to_text(suffix):
        raise InvalidArgumentError(f"A suffix cannot hold a slash: {suffix!r}")
    directories = temp_directories(fs, host)
    if not directories:
        tried = ", ".join(map(repr, host.temp_directory_candidates()))
        raise NotFoundError(f"No writable temporary directory among {tried}")
    while True:
        path = _paths.join(directories[0], f"tfenv-{host.unique_token()}{suffix}")
        with (
            contextlib.suppress(FileExistsError),
            copies.completing(fs.open_write(path, "x", permissions=0o600)),
        ):
            return path


def ask_nearest(fs: FileSystem, path: str, ask: Callable[[str], T], *, missing_ok: bool) -> T:
    """Ask about `path`, or with `missing_ok` about the place where it would be created."""
    while True:
        try:
            return ask(path)
        except ABSENT:
            if not missing_ok or not path or _paths.parent(path) == path:
                raise
            path = _paths.parent(follow_links(fs, path))
