"""`HttpFileSystem`: web addresses as files and directories."""

from __future__ import annotations

import contextlib
import errno
import functools
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from tfenv.errors import (
    InvalidArgumentError,
    PermissionDeniedError,
    UnauthenticatedError,
    from_errno,
)
from tfenv.fs import _paths
from tfenv.fs._built_in import BuiltIn
from tfenv.fs._clients.client import PerProcess
from tfenv.fs._clients.http.calls import connect
from tfenv.fs._clients.http.files import WebReader, look_up, read_whole
from tfenv.fs._clients.http.index import list_index
from tfenv.fs._clients.requests import Requests, translate_aiohttp
from tfenv.fs._file_info import FileInfo
from tfenv.fs._interface import (
    ABSENT,
    Capabilities,
    Details,
    DirEntry,
    FileStatistics,
    Reader,
    WriteMode,
)
from tfenv.fs._retrier import Retrier
from tfenv.fs._types import FsInfo

_DOUBTS_IN_A_ROW = 32
_EXTENSION = re.compile(r"(?i).\.[a-z][a-z0-9]*\Z")


class HttpFileSystem(BuiltIn):
    """A directory is an HTML page whose address ends in a slash; its links are its entries."""

    # An atomic write then goes straight to `open_write`, and is refused there.
    capabilities = Capabilities(stages_writes=True)

    def __init__(self, options: Mapping[str, Any], scheme: str, retrier: Retrier) -> None:
        self.own_retrier = retrier
        client = PerProcess(functools.partial(connect, options))
        self._requests = Requests(client, translate_aiohttp, retrier)

    def open_read(self, path: str) -> Reader:
        return WebReader(self._requests, path)

    def stat(self, path: str) -> FileStatistics:
        found = look_up(self._requests, path)
        return FileStatistics(found.length or 0, found.mtime_nsec or 0, found.is_directory)

    def file_info(self, path: str) -> FileInfo:
        found = look_up(self._requests, path)
        return FileInfo(
            path,
            found.length or 0,
            found.mtime_nsec or None,
            found.is_directory,
            version=found.version,
            content_type=None if found.is_directory else found.content_type,
        )

    def list_dir(self, path: str) -> list[DirEntry]:
        return list(self.try_list_details(path, is_brief=True))

    def try_list_details(self, path: str, *, is_brief: bool = False) -> Details:
        """Read an index. Only a request shows whether a link with no slash leads to a directory."""
        details: Details = {}
        doubts = _DOUBTS_IN_A_ROW
        for name, is_folder, _ in list_index(self._requests, path):
            info = None
            if not is_folder and not (is_brief and (doubts <= 0 or _EXTENSION.search(name))):
                # The entry stays, so that whoever uses it meets the error.
                with contextlib.suppress(*ABSENT, PermissionDeniedError, UnauthenticatedError):
                    info = self.file_info(_paths.join(re.split("[?#]", path)[0], name))
                doubts = _DOUBTS_IN_A_ROW if info and info.is_directory else doubts - 1
            details[DirEntry(name, info.is_directory if info else is_folder)] = info
        return details

    def try_read(self, path: str) -> bytes | None:
        return read_whole(self._requests, path)

    def try_list_page(self, top: str, after: object) -> None:
        # A name joined to such an address would still lead to `top`, so no file would be found.
        if "?" in top or "#" in top:
            raise InvalidArgumentError(
                "The files below an address with a query or a fragment have no addresses;"
                " give the query as the storage option params",
                filename=top,
            )

    def describe(self, path: str) -> FsInfo:
        return FsInfo(type="http", is_network=True, is_read_only=True)

    def is_root(self, path: str) -> bool:
        return _paths.has_one_segment(path)

    def file_identity(self, path: str) -> str:
        return path

    def _refuse(self, path: str) -> NoReturn:
        raise from_errno(errno.EROFS, path)

    def open_write(self, path: str, mode: WriteMode, **details: object) -> NoReturn:
        self._refuse(path)

    def rename_file(self, src: str, dst: str, *, overwrite: bool) -> NoReturn:
        self._refuse(src)

    create_dir = delete_dir = delete_file = sync_dir = try_delete_tree = _refuse
