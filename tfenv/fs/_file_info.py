"""`FileInfo`: all that is known of one file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import final

from tfenv import _old_pickles
from tfenv.errors import redact


@final
@dataclass(frozen=True, repr=False)
class FileInfo:
    """A file or directory. What the backend or a listing does not give is None, or empty.

    A version changes with every write call that changes the content, even within one second. A
    store through a memory mapping is no such call, and may leave a local version as it was. A
    version may also change when the content has not, as after a `chmod` or a rename. On S3 it is
    the ETag, so an old one can return when the same content does. On GCS it is the generation.

    Attributes:
        path: Its path or URL.
        length: Its size in bytes, which means nothing for a directory.
        mtime_nsec: When it last changed, in nanoseconds since the epoch.
        is_directory: Whether it is a directory.
        version: Opaque text for `if_version`.
        content_type: The media type that a store serves it with.
        metadata: The names and values that were stored with it.
        headers: The `Cache-Control`, `Content-Disposition`, `Content-Encoding` and
            `Content-Language` that a store serves it with.
    """

    __module__ = "tfenv.fs"

    path: str
    length: int
    mtime_nsec: int | None
    is_directory: bool
    version: str | None = None
    content_type: str | None = None
    metadata: Mapping[str, str] = field(default_factory=dict, hash=False)
    headers: Mapping[str, str] = field(default_factory=dict, hash=False)

    __setstate__ = _old_pickles.restore_file_info

    def __repr__(self) -> str:
        shown = {**vars(self), "path": redact(self.path)}
        return f"FileInfo({', '.join(f'{name}={value!r}' for name, value in shown.items())})"
