"""Files: the `FileSystem` interface, its wrappers and handles, and filesystem types."""

import sys
from typing import TYPE_CHECKING

from tfenv._interrupts import import_whole
from tfenv.fs._files import handles as _handles
from tfenv.fs._files.handles import RandomAccessFile, WritableFile
from tfenv.fs._interface import DirEntry, Editor, FileStatistics, FileSystem, Reader, Writer
from tfenv.fs._write_options import WriteOptions

__all__ = [
    "CachingFileSystem",
    "DirEntry",
    "Editor",
    "FileInfo",
    "FileStatistics",
    "FileSystem",
    "ForwardingFileSystem",
    "FsInfo",
    "RandomAccessFile",
    "Reader",
    "RetryingFileSystem",
    "WritableFile",
    "WriteOptions",
    "Writer",
    "fs_type_from_magic",
]

sys.modules["tfenv.fs._handles"] = _handles  # Pickles from release 1.0 use this name.

if TYPE_CHECKING:
    from tfenv.fs._caching import CachingFileSystem
    from tfenv.fs._file_info import FileInfo
    from tfenv.fs._forwarding import ForwardingFileSystem
    from tfenv.fs._retrying import RetryingFileSystem
    from tfenv.fs._types import FsInfo, fs_type_from_magic
else:
    # These are imported on first use, so that a program with only local files starts quickly.
    _MODULE_OF = {
        "CachingFileSystem": "_caching",
        "FileInfo": "_file_info",
        "ForwardingFileSystem": "_forwarding",
        "RetryingFileSystem": "_retrying",
        "FsInfo": "_types",
        "fs_type_from_magic": "_types",
    }

    def __getattr__(name):
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'tfenv.fs' has no attribute {name!r}")
        return getattr(import_whole(f"tfenv.fs.{_MODULE_OF[name]}"), name)
