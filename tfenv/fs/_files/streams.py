"""`Env.open`: checks its arguments, and chooses the standard `io` object to return."""

from __future__ import annotations

import codecs
import io
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, cast

from tfenv._checks import whole_number
from tfenv._interrupts import import_whole
from tfenv.errors import InvalidArgumentError
from tfenv.fs._files.handles import WritableFile, open_writable
from tfenv.fs._files.read_streams import binary_reader
from tfenv.fs._files.write_streams import BinaryUpdater, BinaryWriter, TextWriter
from tfenv.fs._interface import write_options

if TYPE_CHECKING:
    from tfenv.fs._files.annotations import Stream
    from tfenv.fs._interface import FileSystem, UpdateMode, WriteMode, Writer


def open_stream(
    fs: FileSystem,
    path: str,
    mode: str,
    new_scratch_file: Callable[[], Writer],
    *,
    encoding: str,
    errors: str | None,
    newline: str | None,
    buffering: int,
    atomic: bool,
    content_type: str | None,
    metadata: Mapping[str, str] | None,
    headers: Mapping[str, str] | None,
) -> Stream[Any]:
    if not isinstance(mode, str):
        raise InvalidArgumentError(f"mode must be text, such as 'rb', not {mode!r}")
    binary, updates = "b" in mode, "+" in mode
    action = cast("UpdateMode", mode.replace("b" if binary else "t", "", 1).replace("+", "", 1))
    if action not in ("r", "w", "a", "x"):
        raise InvalidArgumentError(f"Mode {mode!r} is not one of r, w, a, x, with +, and b or t")
    buffer_bytes = (
        None if buffering in (-1, 1) else whole_number(buffering, "buffering", at_least=0)
    )
    _check_text_options(binary, encoding, errors, newline, buffering)

    text: io.TextIOWrapper[Any]
    if action == "r" and not updates:
        if atomic:
            raise InvalidArgumentError("Only a write can be atomic", filename=path)
        if content_type is not None or metadata is not None or headers is not None:
            reason = "Only a write takes content_type, metadata or headers"
            raise InvalidArgumentError(reason, filename=path)
        reader = binary_reader(fs.open_read(path), path, buffer_bytes, for_text=not binary)
        if binary:
            return cast("Stream[bytes]", reader)
        text = io.TextIOWrapper(reader, encoding, errors, newline, buffering == 1)
    else:
        options = write_options(content_type, metadata, headers=headers)
        if updates:
            import_whole("tfenv.fs._files.updates")
            from tfenv.fs._files.updates import open_update

            writer = open_update(fs, path, action, options, new_scratch_file, atomic=atomic)
            file = WritableFile(writer, path)
        else:
            file = open_writable(fs, path, cast("WriteMode", action), options, atomic=atomic)
        if not atomic and file._usable_writer().staged:
            file._opening = import_whole("tfenv.fs._files.endings").Opening()
        stream = (BinaryUpdater if updates else BinaryWriter)(file, action, buffer_bytes)
        if binary:
            return cast("Stream[bytes]", stream)
        text = TextWriter(stream, encoding, errors, newline, line_buffering=buffering == 1)
    text.mode = mode  # type: ignore[misc]
    return cast("Stream[str]", text)


def _check_text_options(
    binary: bool, encoding: str, errors: str | None, newline: str | None, buffering: int
) -> None:
    """Refuse bad ones before the file is opened, since that may empty it."""
    if binary:
        if newline is not None or errors is not None:
            raise InvalidArgumentError("A binary mode takes no newline or errors argument")
        return
    if buffering == 0:
        raise InvalidArgumentError("Text cannot be unbuffered; buffering=1 flushes each line")
    try:
        io.TextIOWrapper(io.BytesIO(), encoding, newline=newline)
        codecs.lookup_error(errors or "strict")
    except (LookupError, ValueError) as error:
        raise InvalidArgumentError(str(error)) from error
