"""The commands' names, options and help."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from tfenv.cli._commands import run_fstype, run_info, run_magic, run_mounts
from tfenv.cli._output import PROGRAM, for_terminal
from tfenv.errors import redact


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(for_terminal(redact(message)))


def parse(words: Sequence[str]) -> argparse.Namespace:
    """Return the arguments, whose `run` is the command's function, or raise `SystemExit`."""
    parser = _Parser(
        prog=PROGRAM,
        description="Show filesystem types, mounts and this process's limits.",
        epilog="Exit status: 0; 1 for a failed path or check; 2 for wrong usage.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.set_defaults(run=run)
        return added

    fstype = command("fstype", run_fstype, "print the filesystem type of each path")
    fstype.add_argument("paths", nargs="+", metavar="PATH", help="a local path or a URL")
    fstype.add_argument(
        "--missing-ok", action="store_true", help="answer for the nearest existing ancestor"
    )
    fstype.add_argument(
        "--require-local", action="store_true", help="fail unless each is known to be local"
    )
    magic = command("magic", run_magic, "print the name of a statfs(2) magic number")
    magic.add_argument("number", type=_hex_number, metavar="HEX", help="such as 0x6969 or ef53")
    mounts = command("mounts", run_mounts, "list every mount, without touching any")
    info = command("info", run_info, "show the clock, CPUs, memory, temporary folders and schemes")
    for each in fstype, mounts, info:
        each.add_argument("--json", action="store_true", help="print everything known, as JSON")
    if len(words) == 2 and words[0] == "magic" and re.fullmatch(r"-[0-9a-fA-Fx]+", words[1]):
        words = ["magic", "--", words[1]]  # argparse would take a negative number for an option.
    return parser.parse_args(words)


def _hex_number(text: str) -> int:
    # A signed 32-bit number may have been widened to 64 bits by the tool that printed it.
    match = re.fullmatch(r"(-?)(?:0x)?(?:0*|f{8}(?=[89a-f].{7}))([0-9a-f]{1,8})", text.lower())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a 32-bit hexadecimal number")
    return int(match[1] + match[2], 16)
