"""What a caller may ask of a write besides its mode."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, final

from tfenv.errors import InvalidArgumentError, UnimplementedError

# After a lost reply, this metadata key tells a client's own write from a rival's.
TOKEN_KEY = "tfenv-write"
# A store gives one of these to an object that was written with no type.
NO_TYPES = ("application/octet-stream", "binary/octet-stream")
# Every store keeps these headers with an object, and serves it with them.
HEADERS = ("Cache-Control", "Content-Disposition", "Content-Encoding", "Content-Language")
_FILE_NAMES = "; give any other file name as filename*=UTF-8'' and then its urllib.parse.quote"


@final
@dataclass(frozen=True, kw_only=True)
class WriteOptions:
    """All that was asked of one write. A wrapper changes it with `dataclasses.replace`.

    Attributes:
        content_type: The media type to store with the file.
        metadata: The names and values to store with it.
        headers: `Cache-Control`, `Content-Disposition`, `Content-Encoding` or `Content-Language`.
        mtime_nsec: The time to give a file that is published by a rename, where times can be set.
        if_version: The version that the file must still have when it is replaced.
        keeps_attributes: With `if_version`, lay the attributes above over that version's own.
        check_conflicts: False if the caller knows that the path is no directory and lies below
            no file, so that a store need not ask.
    """

    __module__ = "tfenv.fs"

    content_type: str | None = None
    metadata: Mapping[str, str] = field(default_factory=dict, hash=False)
    headers: Mapping[str, str] = field(default_factory=dict, hash=False)
    mtime_nsec: int | None = None
    if_version: str | None = None
    keeps_attributes: bool = False
    check_conflicts: bool = True

    def __post_init__(self) -> None:
        content_type, metadata = self.content_type, self.metadata
        if content_type is not None and not (_is_name(content_type) and content_type.isascii()):
            reason = f"content_type must be a media type, such as 'text/csv', not {content_type!r}"
            raise InvalidArgumentError(reason)
        if not isinstance(self.if_version, str | None):
            kind = type(self.if_version).__name__
            raise InvalidArgumentError(f"if_version must be the version of a FileInfo, not {kind}")
        if not isinstance(metadata, Mapping):
            raise InvalidArgumentError(f"metadata must be a mapping, not {type(metadata).__name__}")
        for key, value in metadata.items():
            if not _is_name(key) or is_token_key(key):
                raise InvalidArgumentError(f"{key!r} cannot be a metadata key")
            if not isinstance(value, str) or value.encode(errors="ignore").decode() != value:
                raise InvalidArgumentError(f"The metadata {key!r} must be a str of valid Unicode")
        object.__setattr__(self, "metadata", dict(metadata))  # The caller may change its own.
        object.__setattr__(self, "headers", _checked_headers(self.headers))

    def _attributes(self) -> WriteOptions | None:
        """Return only what is stored with the file, or None if that is nothing."""
        kind, metadata, headers = self.content_type, self.metadata, self.headers
        if kind or metadata or headers:
            return WriteOptions(content_type=kind, metadata=metadata, headers=headers)
        return None

    def _keyword_for(self, method: Callable[..., object], path: str) -> dict[str, Any]:
        """Return what passes these to a filesystem's method, which need not take `options`."""
        is_method = isinstance(method, MethodType)
        if _method_takes_options(method.__func__) if is_method else _takes_options(method):  # type: ignore[attr-defined]
            return {"options": self}
        names = ("content_type", "metadata", "headers", "if_version")
        if asked := [name for name in names if getattr(self, name) not in (None, {})]:
            raise UnimplementedError(
                f"{getattr(method, '__qualname__', method)} cannot carry {' or '.join(asked)};"
                " add the argument options=None to it, and pass that on",
                filename=path,
            )
        return {}


def _takes_options(method: Callable[..., object]) -> bool:
    parameters = inspect.signature(method).parameters
    rest = next((name for name, each in parameters.items() if each.kind is each.VAR_KEYWORD), None)
    if "options" in parameters or rest is None:
        return "options" in parameters
    function = inspect.unwrap(method)
    if not inspect.isfunction(function) or function.__module__.startswith("tfenv."):
        return True
    # Keywords that are accepted and never passed on would be dropped.
    code = function.__code__
    steps = list(dis.get_instructions(code))
    passes_on = any(
        step.opname == "DICT_MERGE" and rest in before.argrepr
        for before, step in itertools.pairwise(steps)
    )
    return passes_on or "options" in code.co_consts or rest in code.co_cellvars


_method_takes_options = functools.lru_cache(_takes_options)


def _checked_headers(given: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(given, Mapping):
        raise InvalidArgumentError(f"headers must be a mapping, not {type(given).__name__}")
    headers = {str(name).title(): value for name, value in given.items()}
    for name, value in headers.items():
        if name not in HEADERS:
            raise InvalidArgumentError(f"A store keeps {', '.join(HEADERS)}, and not {name!r}")
        if not (_is_name(value) and value.isascii()):
            reason = f"{name} must be one line of ASCII, not {value!r}"
            raise InvalidArgumentError(reason + _FILE_NAMES * (name == "Content-Disposition"))
    return headers


def is_token_key(key: str) -> bool:
    return key.lower().replace("_", "-") == TOKEN_KEY  # Azure's keys cannot hold a hyphen.


def _is_name(text: object) -> bool:
    return isinstance(text, str) and text.isprintable() and bool(text) and text == text.strip()
