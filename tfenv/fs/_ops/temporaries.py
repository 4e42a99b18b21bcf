"""Temporary files."""

import contextlib
from collections.abc import Callable

from tfenv.errors import InvalidArgumentError, NotFoundError
from tfenv.fs import _paths
from tfenv.fs._interface import FileSystem
from tfenv.fs._ops import copies
from tfenv.host import Host


def create_temp_file(
    fs: FileSystem, host: Host, can_write_in: Callable[[str], bool], suffix: str
) -> str:
    if "/" in _paths.to_text(suffix):
        raise InvalidArgumentError(f"A suffix cannot hold a slash: {suffix!r}")
    directory = next(filter(can_write_in, host.temp_directory_candidates()), None)
    if directory is None:
        tried = ", ".join(map(repr, host.temp_directory_candidates()))
        raise NotFoundError(f"No writable temporary directory among {tried}")
    while True:
        path = _paths.join(directory, f"tfenv-{host.unique_token()}{suffix}")
        with (
            contextlib.suppress(FileExistsError),
            copies.completing(fs.open_write(path, "x", permissions=0o600)),
        ):
            return path
