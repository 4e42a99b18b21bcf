"""The read-only HTTP backend, over the session of fsspec's `HTTPFileSystem`."""

from tfenv.fs._clients.http.calls import connect as _connect
from tfenv.fs._clients.http.filesystem import HttpFileSystem

# Pickles from release 1.0 look for `_connect` here.
__all__ = ["HttpFileSystem", "_connect"]
