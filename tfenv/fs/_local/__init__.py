"""The local backend."""

from tfenv.fs._local.filesystem import LocalFileSystem as LocalFileSystem
