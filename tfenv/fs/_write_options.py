"""What a caller may ask of a write besides its mode, and how that reaches the backend."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, cast, final

from tfenv.errors import InvalidArgumentError

WriteMode = Literal["w", "a", "x"]
# After a lost reply, this metadata key tells a client's own write from a rival's.
TOKEN_KEY = "tfenv-write"


@final
class WriteOptions:
    """The `content_type`, `metadata` and `if_version` of one write, as `Env.write_file` has them.

    They travel with the `mode` of `FileSystem.open_write`, which is still a `str`. So they pass
    through a wrapper that knows nothing of them, as long as it passes `mode` on as it came.
    """

    def __init__(
        self,
        content_type: str | None = None,
        metadata: Mapping[str, str] | None = None,
        if_version: str | None = None,
    ) -> None:
        self.content_type = content_type
        self.metadata: Mapping[str, str] = metadata or {}
        self.if_version = if_version
        self._is_taken = False
        self._keeps_attributes = False  # With `if_version`, this lays the options over the old.

    @staticmethod
    def take(mode: WriteMode) -> WriteOptions:
        """Return the options that came with `mode`, and undertake to check their `if_version`.

        A write with an `if_version` that no backend takes is `UnimplementedError`.
        """
        options = options_of(mode)
        options._is_taken = True
        return options


class _ModeWithOptions(str):
    options: WriteOptions


_NO_OPTIONS = WriteOptions()


def options_of(mode: WriteMode) -> WriteOptions:
    return getattr(mode, "options", _NO_OPTIONS)


def mode_with(
    mode: WriteMode,
    content_type: str | None,
    metadata: Mapping[str, str] | None,
    if_version: str | None = None,
) -> WriteMode:
    """Check a caller's options, alike on every backend, and attach them to `mode`."""
    if content_type is None and metadata is None and if_version is None:
        return mode
    if content_type is not None and not (_is_name(content_type) and content_type.isascii()):
        reason = f"content_type must be a media type, such as 'text/csv', not {content_type!r}"
        raise InvalidArgumentError(reason)
    if not isinstance(if_version, str | None):
        reason = f"if_version must be the version of a FileInfo, not {type(if_version).__name__}"
        raise InvalidArgumentError(reason)
    if not isinstance(metadata, Mapping | None):
        raise InvalidArgumentError(f"metadata must be a mapping, not {type(metadata).__name__}")
    for key, value in (metadata or {}).items():
        if not _is_name(key) or is_token_key(key):
            raise InvalidArgumentError(f"{key!r} cannot be a metadata key")
        if not isinstance(value, str) or value.encode(errors="ignore").decode() != value:
            raise InvalidArgumentError(f"The metadata {key!r} must be a str of valid Unicode")
    carrier = _ModeWithOptions(mode)
    carrier.options = WriteOptions(content_type, dict(metadata or {}), if_version)
    return cast(WriteMode, carrier)


def is_token_key(key: str) -> bool:
    return key.lower().replace("_", "-") == TOKEN_KEY  # Azure's keys cannot hold a hyphen.


def _is_name(text: object) -> bool:
    return isinstance(text, str) and text.isprintable() and bool(text) and text == text.strip()
