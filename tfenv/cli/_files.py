"""The commands that show and delete files: `ls`, `cat`, `stat`, `du` and `rm`."""

import contextlib
import dataclasses
import errno
import json
import os
import select
import stat
import sys
from argparse import Namespace
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import IO, Any

from tfenv.cli._output import Failures, for_terminal, print_json, print_line, print_table
from tfenv.clock import NANOS_PER_SECOND
from tfenv.env import Env
from tfenv.errors import InvalidArgumentError, from_errno, redact
from tfenv.fs import FileInfo, _paths
from tfenv.fs._descriptions import describe_children
from tfenv.fs._ops.copies import CHUNK_BYTES
from tfenv.fs._ops.walk import named
from tfenv.fs._transfer.sources import Source, entry_at

STANDARD = "-"


def run_ls(env: Env, arguments: Namespace) -> int:
    failures = Failures()

    def listed() -> Iterator[tuple[str, FileInfo]]:
        for path in arguments.paths:
            with failures.reported():
                yield from _listing(env, path, arguments)

    if arguments.json:
        # A listing may be longer than memory, so the array is printed as it comes.
        separator = "["
        for _, info in listed():
            print(separator, json.dumps(_as_json(info)), sep="\n  ", end="")
            separator = ","
        print("[]" if separator == "[" else "\n]")
        return failures.status
    for name, info in listed():
        shown = redact(name) + "/" * info.is_directory
        length = "-" if info.is_directory else info.length
        print_line(f"{length:>13}  {_when(info):<20}  {shown}" if arguments.long else shown)
    return failures.status


def _listing(env: Env, path: str, arguments: Namespace) -> Iterator[tuple[str, FileInfo]]:
    """Yield each entry's name and description. Names are bare if they are of one directory."""
    try:
        if arguments.recursive:
            yield from ((info.path, info) for info in env.list_files(path))
            return
        fs, name = env._files.resolve(path)
        if arguments.long or arguments.json:
            children = describe_children(fs, name)
        else:
            entries = sorted(fs.list_dir(name))
            children = {each: FileInfo("", 0, None, each.is_directory) for each in entries}
    except NotADirectoryError:
        yield path, env.file_info(path)
        return
    for entry, info in named(children).items():
        whole = _paths.join(path, entry.name)
        yield whole if arguments.paths[1:] else entry.name, dataclasses.replace(info, path=whole)


def _when(info: FileInfo) -> str:
    if info.mtime_nsec is not None:
        with contextlib.suppress(OverflowError, ValueError):  # Some disks allow any year.
            time = datetime.fromtimestamp(info.mtime_nsec // NANOS_PER_SECOND, UTC)
            return time.isoformat().replace("+00:00", "Z")
    return "-"


def _as_json(info: FileInfo) -> dict[str, Any]:
    return {**vars(info), "path": redact(info.path), "metadata": dict(info.metadata)}


def run_stat(env: Env, arguments: Namespace) -> int:
    failures, found = Failures(), []
    for path in arguments.paths:
        with failures.reported():
            found.append(env.file_info(path))
    if arguments.json:
        print_json([_as_json(info) for info in found])
        return failures.status
    for info in found:
        rows = [
            ["Path", redact(info.path)],
            ["Type", "directory" if info.is_directory else "file"],
            ["Length", "" if info.is_directory else str(info.length)],
            ["Modified", _when(info).strip("-")],
            ["Version", info.version or ""],
            ["Content type", info.content_type or ""],
            *([name, value] for name, value in info.headers.items()),
            *(["Metadata", f"{key}={value}"] for key, value in sorted(info.metadata.items())),
        ]
        print(end="" if info is found[0] else "\n")
        print_table([row for row in rows if row[1]])
    return failures.status


def run_cat(env: Env, arguments: Namespace) -> int:
    failures = Failures()
    for path in arguments.paths:
        with failures.reported():
            send_to_output(env, path)
    return failures.status


def send_to_output(env: Env, path: str, output: IO[bytes] | None = None) -> None:
    if output is None and sys.stdout is None:
        raise from_errno(errno.EBADF, message="Standard output is closed")
    output = output or sys.stdout.buffer
    is_input = path == STANDARD
    opened: Any = contextlib.nullcontext(standard_input()) if is_input else env.open(path, "rb")
    with opened as file:
        _refuse_own_output(file, output, path)
        # `read1` gives what has come so far, so a pipe is passed on without delay.
        while data := file.read1(CHUNK_BYTES):
            rest = memoryview(data)
            while rest:  # An unbuffered output may take only a part, or none if it does not block.
                if (count := output.write(rest)) is None:
                    select.select([], [output], [])
                rest = rest[count or 0 :]
            output.flush()


def _refuse_own_output(file: IO[bytes], output: IO[bytes], path: str) -> None:
    try:
        read, written = os.fstat(file.fileno()), os.fstat(output.fileno())
    except OSError:  # One of them is no file of this machine.
        return
    if stat.S_ISREG(written.st_mode) and os.path.samestat(read, written) and read.st_size:
        raise InvalidArgumentError("The input is the output, so it would never end", filename=path)


def standard_input() -> Any:
    if sys.stdin is None:
        raise from_errno(errno.EBADF, message="Standard input is closed")
    return sys.stdin.buffer


def run_du(env: Env, arguments: Namespace) -> int:
    failures = Failures()
    for path in arguments.paths:
        with failures.reported():
            fs, name = env._files.resolve(path)
            top = entry_at(fs, name)
            is_tree = top.kind == "directory"
            entries = Source(fs, name, keeps_links=True).entries(failures.add) if is_tree else [top]
            size = sum(entry.length for entry in entries)
            print(
                _in_units(size) if arguments.human else size, for_terminal(redact(path)), sep="\t"
            )
    return failures.status


def _in_units(size: int) -> str:
    power = max(size.bit_length() - 1, 0) // 10
    return f"{size / 1024**power:.1f}{'KMGTPE'[power - 1]}" if power else str(size)


def run_rm(env: Env, arguments: Namespace) -> int:
    failures = Failures()
    for path in arguments.paths:
        with failures.reported():
            try:
                delete = env.delete_recursively if arguments.recursive else env.delete_file
                delete(path, missing_ok=arguments.missing_ok)
            except IsADirectoryError:
                raise from_errno(errno.EISDIR, path, "Is a directory; use -r") from None
    return failures.status
