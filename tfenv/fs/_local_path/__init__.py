"""`Env.local_path`: a name on the real disk that stands for a file or a directory anywhere."""

from __future__ import annotations

import contextlib

from tfenv.errors import InvalidArgumentError
from tfenv.fs._interface import FileSystem
from tfenv.fs._local_path.directories import local_directory
from tfenv.fs._local_path.files import file_to_read, file_to_write
from tfenv.fs._transfer.engine import Tools


def local_path(
    fs: FileSystem, path: str, mode: str, tools: Tools
) -> contextlib.AbstractContextManager[str]:
    if mode not in ("r", "w", "r+"):
        raise InvalidArgumentError(f"mode must be 'r', 'w' or 'r+', not {mode!r}")
    if path.endswith("/"):
        return local_directory(fs, path, mode, tools)
    return file_to_read(fs, path, tools) if mode == "r" else file_to_write(fs, path, mode)
