"""The commands' names, options and help."""

import argparse
import importlib
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from tfenv.cli._commands import run_fstype, run_info, run_magic, run_mounts
from tfenv.cli._configuration import with_fsspec_configuration
from tfenv.cli._output import PROGRAM, for_terminal
from tfenv.env import Env
from tfenv.errors import redact


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(for_terminal(redact(message)))


def parse(words: Sequence[str]) -> argparse.Namespace:
    """Return the arguments, whose `run` is the command's function, or raise `SystemExit`."""
    words = list(words)
    parser = _Parser(
        prog=PROGRAM,
        description="Work with files on any path or URL, show filesystem types and limits, and"
        " test a program against power cuts and failing calls.",
        epilog="Exit status: 0; 1 for a failed path or check; 2 for wrong usage.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, summary: str, **more: Any) -> argparse.ArgumentParser:
        added = commands.add_parser(
            name, help=summary, description=summary, allow_abbrev=False, **more
        )
        added.set_defaults(run=run)
        return added

    _add_file_commands(command)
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
    testers = {"powercut": _add_powercut(command), "faults": _add_faults(command)}
    if words and words[0] in testers:
        # argparse would take options, and any second `--`, out of the program's arguments.
        end = words.index("--") if "--" in words else len(words)
        if not words[end + 1 :] and {"-h", "--help"}.isdisjoint(words):
            testers[words[0]].error("the program to run must follow --")
        return parser.parse_args(words[:end], argparse.Namespace(program=words[end + 1 :]))
    if len(words) == 2 and words[0] == "magic" and re.fullmatch(r"-[0-9a-fA-Fx]+", words[1]):
        words = ["magic", "--", words[1]]  # argparse would take a negative number for an option.
    return parser.parse_args(words)


def _on_files(module: str, name: str) -> Callable[[Env, argparse.Namespace], int]:
    """Return a file command. It is imported when it runs, so that the others start quickly."""

    def run(env: Env, arguments: argparse.Namespace) -> int:
        command = getattr(importlib.import_module(f"tfenv.cli.{module}"), name)
        return int(command(with_fsspec_configuration(env, vars(arguments).values()), arguments))

    return run


def _add_file_commands(command: Callable[..., argparse.ArgumentParser]) -> None:
    ls = command("ls", _on_files("_files", "run_ls"), "list directories")
    ls.add_argument("paths", nargs="*", default=["."], metavar="PATH", help="a local path or a URL")
    ls.add_argument("-l", dest="long", action="store_true", help="add sizes, and times in UTC")
    ls.add_argument("-R", dest="recursive", action="store_true", help="list every file below")
    cat = command("cat", _on_files("_files", "run_cat"), "write files to standard output")
    stat = command("stat", _on_files("_files", "run_stat"), "describe files and directories")
    cp = command("cp", _on_files("_copying", "run_cp"), "copy files and trees")
    cp.epilog = (
        "With -r, DST becomes the copy of SRC, whether or not it exists. To copy a directory into"
        " another, end DST with a slash and SRC without one. - is standard input or output."
    )
    cp.add_argument(
        "--update",
        action="store_true",
        help="skip what is the same, and keep what was changed later",
    )
    mv = command("mv", _on_files("_copying", "run_mv"), "move files and trees")
    sync = command("sync", _on_files("_copying", "run_sync"), "make a tree hold what another holds")
    sync.add_argument("source", metavar="SRC", help="a local directory or a URL")
    sync.add_argument("destination", metavar="DST", help="the directory that becomes its mirror")
    sync.add_argument(
        "--delete", action="store_true", help="if all goes well, delete what SRC lacks"
    )
    sync.add_argument(
        "--exclude",
        action="append",
        default=[],
        metavar="PATTERN",
        help="neither copy nor delete these; with no slash, a name at any depth",
    )
    sync.add_argument("--dry-run", action="store_true", help="only list what would be done")
    du = command("du", _on_files("_files", "run_du"), "add up the bytes of trees", add_help=False)
    du.add_argument("--help", action="help", help="show this help message and exit")
    du.add_argument("-h", dest="human", action="store_true", help="use units such as K, M and G")
    du.add_argument("paths", nargs="*", default=["."], metavar="PATH", help="a local path or a URL")
    rm = command("rm", _on_files("_files", "run_rm"), "delete files and trees")
    rm.add_argument("-f", dest="missing_ok", action="store_true", help="ignore what is missing")
    for each in cat, stat, rm:
        each.add_argument("paths", nargs="+", metavar="PATH", help="a local path or a URL")
    for each in cp, mv:
        each.add_argument("sources", nargs="+", metavar="SRC", help="a local path or a URL")
        each.add_argument("destination", metavar="DST", help="the new name, or a directory")
    for each in cp, rm:
        each.add_argument("-r", "-R", dest="recursive", action="store_true", help="take trees too")
    for each in ls, stat:
        each.add_argument("--json", action="store_true", help="print everything known, as JSON")


def _add_powercut(
    command: Callable[[str, Any, str], argparse.ArgumentParser],
) -> argparse.ArgumentParser:
    def run(env: Env, arguments: argparse.Namespace) -> int:
        from tfenv.cli._powercut import run_powercut

        return run_powercut(arguments)

    added = command("powercut", run, "check all that a power cut could leave of a program's work")
    added.epilog = (
        "The program runs once, under strace. The check then runs in a copy of FOLDER for each"
        " state, and $TFENV_OUTPUT names a file with what the program had printed before the cut."
        " Where mount namespaces are allowed, FOLDER's own path leads the check into the copy."
        " The program's output is a terminal, so that it prints each line at once, with colours"
        " and pagers off, and the recording lasts until every process has closed that terminal."
        " A program that a signal ends is checked too. Exit status: 0 if all pass; 1 if one fails;"
        " 2 for wrong usage, if the program or the recording fails, if nothing changed, or if the"
        " check fails on the untouched folder."
    )
    _add_check(added, 10_000, "states", "a check")
    added.add_argument(
        "--model",
        choices=["posix", "linux", "ext4", "xfs", "btrfs", "kill"],
        default="posix",
        help="whose states to try: all that POSIX allows, a real filesystem's, or a kill's",
    )
    added.add_argument("--jobs", type=_count, default=1, metavar="N", help="run N checks at once")
    return added


def _add_faults(
    command: Callable[[str, Any, str], argparse.ArgumentParser],
) -> argparse.ArgumentParser:
    def run(env: Env, arguments: argparse.Namespace) -> int:
        from tfenv.cli._faults import run_faults

        return run_faults(arguments)

    added = command(
        "faults", run, "fail each of a program's file calls in turn, and check its work"
    )
    added.epilog = (
        "The program runs in a fresh copy of FOLDER once for each call that it makes there, with"
        " that call failing. The check then runs in the copy. $TFENV_STATUS is the program's exit"
        " status, and $TFENV_OUTPUT names a file with what it printed. Exit status: 0 if all pass;"
        " 1 if one fails, hangs or crashes; 2 for wrong usage, if the program or the check fails"
        " when no call does, or if a call could not be tested."
    )
    _add_check(added, 1000, "calls", "the program or a check")
    return added


def _add_check(added: argparse.ArgumentParser, limit: int, tried: str, timed: str) -> None:
    added.usage = "%(prog)s FOLDER --check COMMAND [OPTION ...] -- PROGRAM [ARG ...]"
    added.add_argument("folder", metavar="FOLDER", help="the local folder that the program changes")
    added.add_argument(
        "--check",
        required=True,
        type=_shell_command,
        metavar="COMMAND",
        help="a shell command that fails on bad data",
    )
    added.add_argument(
        "--limit", type=_count, default=limit, metavar="N", help=f"try at most N {tried} ({limit})"
    )
    added.add_argument(
        "--timeout",
        type=_seconds,
        default=60,
        metavar="S",
        help=f"fail {timed} after S seconds (60)",
    )
    added.add_argument("--json", action="store_true", help="print the verdict as JSON")


def _shell_command(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("an empty command would pass every state")
    return text


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _seconds(text: str) -> float:
    if not re.fullmatch(r"\d{0,9}\.?\d{1,9}", text) or not 0 < float(text) < 1e9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return float(text)


def _hex_number(text: str) -> int:
    # A signed 32-bit number may have been widened to 64 bits by the tool that printed it.
    match = re.fullmatch(r"(-?)(?:0x)?(?:0*|f{8}(?=[89a-f].{7}))([0-9a-f]{1,8})", text.lower())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a 32-bit hexadecimal number")
    return int(match[1] + match[2], 16)
