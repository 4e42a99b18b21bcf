"""Files: the `FileSystem` interface, its wrappers and handles, and filesystem types."""

from typing import TYPE_CHECKING

from tfenv._interrupts import import_whole
from tfenv.fs._files.handles import RandomAccessFile, WritableFile
from tfenv.fs._interface import (
    Capabilities,
    DirEntry,
    Editor,
    FileStatistics,
    FileSystem,
    Reader,
    Writer,
)

__all__ = [
    "CachingFileSystem",
    "Capabilities",
    "DirEntry",
    "Editor",
    "FileInfo",
    "FileStatistics",
    "FileSystem",
    "ForwardingFileSystem",
    "FsInfo",
    "MirrorResult",
    "RandomAccessFile",
    "Reader",
    "RetryingFileSystem",
    "WritableFile",
    "WriteOptions",
    "Writer",
    "fs_type_from_magic",
]

if TYPE_CHECKING:
    from tfenv.fs._caching import CachingFileSystem
    from tfenv.fs._file_info import FileInfo
    from tfenv.fs._forwarding import ForwardingFileSystem
    from tfenv.fs._retrying import RetryingFileSystem
    from tfenv.fs._transfer.mirrors import MirrorResult
    from tfenv.fs._types import FsInfo, fs_type_from_magic
    from tfenv.fs._write_options import WriteOptions
else:
    # These are imported on first use, so that a program with only local files starts quickly.
    _MODULE_OF = {
        "CachingFileSystem": "_caching",
        "FileInfo": "_file_info",
        "ForwardingFileSystem": "_forwarding",
        "MirrorResult": "_transfer.mirrors",
        "RetryingFileSystem": "_retrying",
        "FsInfo": "_types",
        "WriteOptions": "_write_options",
        "fs_type_from_magic": "_types",
    }

    def __getattr__(name):
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'tfenv.fs' has no attribute {name!r}")
        return getattr(import_whole(f"tfenv.fs.{_MODULE_OF[name]}"), name)
