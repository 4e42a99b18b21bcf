"""The command line: `pytfenv`, or `python -m tfenv`."""

from __future__ import annotations

import argparse
import dataclasses
import datetime
import json
import os
import re
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from tfenv._text import printable
from tfenv.clock import NANOS_PER_SECOND
from tfenv.env import Env
from tfenv.errors import OpError, redact
from tfenv.fs import fs_type_from_magic

__all__ = ["main"]

_PROGRAM = "pytfenv"
_OK, _FAILED, _USAGE, _INTERRUPTED = 0, 1, 2, 130
_WIDEST_ALIGNED_CELL = 48


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. Return 0, 1 for a failed path or check, or 2 for wrong usage."""
    try:
        status = _run(argv)
        print(end="", flush=True)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            _complain(f"cannot write the output: {error.strerror}")
        # Otherwise the interpreter tries the same write again at exit, and prints that failure.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _FAILED
    return status


def _run(argv: Sequence[str] | None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if len(words) == 2 and words[0] == "magic" and re.fullmatch(r"-[0-9a-fA-Fx]+", words[1]):
        words.insert(1, "--")  # It is a negative number, not an option.
    try:
        arguments = _parser().parse_args(words)
    except SystemExit as done:
        return _USAGE if done.code else _OK
    try:
        status: int = arguments.run(Env.default(), arguments)
    except OpError as error:
        _complain(error.message)
        return _FAILED
    return status


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(_for_terminal(redact(message)))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog=_PROGRAM,
        description="Show filesystem types, mounts and this process's limits.",
        epilog="Exit status: 0; 1 for a failed path or check; 2 for wrong usage.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.set_defaults(run=run)
        return added

    fstype = command("fstype", _fstype, "print the filesystem type of each path")
    fstype.add_argument("paths", nargs="+", metavar="PATH", help="a local path or a URL")
    fstype.add_argument(
        "--missing-ok", action="store_true", help="answer for the nearest existing ancestor"
    )
    fstype.add_argument(
        "--require-local", action="store_true", help="fail unless each is known to be local"
    )
    magic = command("magic", _magic, "print the name of a statfs(2) magic number")
    magic.add_argument("number", type=_hex_number, metavar="HEX", help="such as 0x6969 or ef53")
    mounts = command("mounts", _mounts, "list every mount, without touching any")
    info = command("info", _info, "show the clock, CPUs, memory, temporary folders and schemes")
    for each in fstype, mounts, info:
        each.add_argument("--json", action="store_true", help="print everything known, as JSON")
    return parser


def _hex_number(text: str) -> int:
    # A signed 32-bit number may have been widened to 64 bits on its way here.
    match = re.fullmatch(r"(-?)(?:0x)?(?:0*|f{8}(?=[89a-f].{7}))([0-9a-f]{1,8})", text.lower())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a 32-bit hexadecimal number")
    return int(match[1] + match[2], 16)


def _fstype(env: Env, arguments: argparse.Namespace) -> int:
    status, described = _OK, []
    for path in arguments.paths:
        try:
            info = env.fs_info(path, missing_ok=arguments.missing_ok)
        except OpError as error:
            _complain(error.message)
            status = _FAILED
            continue
        if arguments.json:
            described.append({"path": redact(path), **dataclasses.asdict(info)})
        else:
            _say(info.type)
        if arguments.require_local and info.is_network is not False:
            verdict = "is a network filesystem" if info.is_network else "may not be local"
            _complain(f"{redact(path)!r} is on {info.type}, which {verdict}")
            status = _FAILED
    if arguments.json:
        _say_json(described)
    return status


def _magic(env: Env, arguments: argparse.Namespace) -> int:
    _say(fs_type_from_magic(arguments.number))
    return _OK


def _mounts(env: Env, arguments: argparse.Namespace) -> int:
    mounts = env.mounts()
    if arguments.json:
        _say_json([dataclasses.asdict(mount) for mount in mounts])
        return _OK
    rows = [["MOUNT POINT", "TYPE", "NETWORK", "ACCESS", "SOURCE"]]
    for mount in mounts:
        network = {True: "yes", False: "no", None: "unknown"}[mount.is_network]
        access = "ro" if mount.is_read_only else "rw"
        rows.append([mount.mount_point or "-", mount.type, network, access, mount.source or "-"])
    _say_table(rows)
    return _OK


def _info(env: Env, arguments: argparse.Namespace) -> int:
    now_nanos, monotonic = env.now_nanos(), env.monotonic()
    now = datetime.datetime.fromtimestamp(now_nanos // NANOS_PER_SECOND, datetime.UTC).isoformat()
    cpus, memory, schemes = env.cpu_count(), env.memory_limit(), env.registered_schemes()
    folders = [{"path": path, "type": env.fs_type(path)} for path in env.local_temp_directories()]
    if arguments.json:
        _say_json(
            {
                "now": now,
                "now_nanos": now_nanos,
                "monotonic": monotonic,
                "cpu_count": cpus,
                "memory_limit": memory,
                "temp_directories": folders,
                "schemes": schemes,
            }
        )
        return _OK
    _say_table(
        [
            ["Clock", f"{now} (monotonic {monotonic:.3f} s)"],
            ["CPUs", str(cpus)],
            ["Memory", "unknown" if memory is None else _in_units(memory)],
            [
                "Temporary",
                ", ".join("{path} ({type})".format(**each) for each in folders) or "none",
            ],
            ["Schemes", " ".join(schemes)],
        ]
    )
    return _OK


def _in_units(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def _for_terminal(text: str) -> str:
    """Escape line breaks, terminal controls, and what the output's encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def _say(line: str) -> None:
    print(_for_terminal(line))


def _say_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def _say_table(rows: list[list[str]]) -> None:
    cells = [[_for_terminal(cell) for cell in row] for row in rows]
    # One very long cell pushes only its own row out of line.
    widths = [
        max((len(cell) for cell in column if len(cell) <= _WIDEST_ALIGNED_CELL), default=0)
        for column in zip(*cells, strict=True)
    ]
    for row in cells:
        print("  ".join([*map(str.ljust, row[:-1], widths), row[-1]]))


def _complain(message: str) -> None:
    if sys.stderr:  # If it is closed, `print` would mix the message into the results.
        print(f"{_PROGRAM}: {_for_terminal(message)}", file=sys.stderr)
