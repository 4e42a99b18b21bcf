"""The read-only HTTP backend, over the session of fsspec's `HTTPFileSystem`."""

from tfenv.fs._clients.http.filesystem import HttpFileSystem as HttpFileSystem
