"""`powercut`: run a program once, and then a check on all that a power cut in it could leave."""

import argparse
import collections
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from tfenv.cli._output import FAILED, OK, USAGE, print_error, print_json, print_line
from tfenv.errors import FailedPreconditionError, OpError, from_os_error, redact
from tfenv.testing._crash.causes import Causes, Group
from tfenv.testing._trace.printing import Printout
from tfenv.testing._trace.recording import FolderRecording, FolderState, recording

_MOST_CAUSES_SHOWN = 10
_MOST_OUTPUT_LINES, _LONGEST_OUTPUT_LINE = 20, 1000


class Verdict(NamedTuple):
    status: int
    output: str


def run_powercut(arguments: argparse.Namespace) -> int:
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            run = _record(arguments.folder, arguments.program)
        notices = [str(each.message) for each in caught if each.category is UserWarning]
        for notice in notices:
            print_error(f"warning: {notice}")
        count, causes = _check_each(run, arguments.check, arguments.limit)
    except OpError as error:
        print_error(error.message)
        return USAGE
    if arguments.json:
        summary = {"states": count, "exhaustive": run.exhaustive, "failed": len(causes)}
        print_json({**summary, "causes": [*map(_as_json, causes.groups())], "warnings": notices})
    else:
        _print_causes(causes, count, run.exhaustive)
    return FAILED if causes else OK


def _record(folder: str, program: list[str]) -> FolderRecording:
    with Printout() as printout, recording(folder, printout) as run:
        try:
            process = subprocess.Popen(program, stdout=printout.writer)
        except OSError as error:
            raise from_os_error(error, program[0]) from error
        try:
            for piece in printout.read():
                if sys.stderr:  # Standard output is kept for the verdict.
                    sys.stderr.buffer.write(piece)
                    sys.stderr.flush()
            if status := process.wait():
                raise FailedPreconditionError(f"The program {_ending(status)}; nothing was checked")
        finally:
            process.terminate()
    return run


def _check_each(run: FolderRecording, check: str, limit: int) -> tuple[int, Causes[Verdict]]:
    count, causes = 0, Causes[Verdict]()
    is_watched = bool(sys.stderr and sys.stderr.isatty())
    with (
        tempfile.TemporaryDirectory(prefix="tfenv-check-") as place,
        tqdm(desc="checked", unit=" states", disable=not is_watched, leave=False) as bar,
    ):
        for state in run.crash_states(limit):
            count += 1
            if (verdict := _check(state, check, Path(place))).status:
                causes.add(state._report, verdict)
                bar.set_postfix(failed=len(causes), refresh=False)
            bar.update()
    return count, causes


def _check(state: FolderState, check: str, place: Path) -> Verdict:
    printed = place / "printed"
    printed.write_bytes(b"".join(mark.data for mark in state.marks))
    # A pipe would keep this waiting for anything that the check has left running.
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        status = subprocess.call(
            check,
            shell=True,
            cwd=state.path,
            env={**os.environ, "TFENV_OUTPUT": str(printed), "PWD": str(state.path)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        output.seek(0)
        lines = collections.deque(output if status else (), _MOST_OUTPUT_LINES)
    return Verdict(status, "\n".join(line.rstrip()[:_LONGEST_OUTPUT_LINE] for line in lines))


def _as_json(group: Group[Verdict]) -> dict[str, object]:
    printed = b"".join(getattr(mark, "data", b"") for mark in group.plainest.marks)
    return {
        "states": group.size,
        "report": group.plainest.in_full(),
        "printed": printed.decode(errors="replace"),
        "check_status": group.detail.status,
        "check_output": redact(group.detail.output),
    }


def _print_causes(causes: Causes[Verdict], count: int, is_exhaustive: bool) -> None:
    groups = causes.groups()
    for number, (size, report, verdict) in enumerate(groups[:_MOST_CAUSES_SHOWN], 1):
        print_line(f"Cause {number} of {len(groups)}, in {_states(size)}. The plainest:")
        for line in report.in_full().splitlines():
            print_line(f"  {line}")
        print_line(f"  The check {_ending(verdict.status)}{':' if verdict.output else '.'}")
        for line in redact(verdict.output).splitlines():
            print_line(f"    {line}")
        print_line("")
    if len(groups) > _MOST_CAUSES_SHOWN:
        print_line(f"--json lists the other {len(groups) - _MOST_CAUSES_SHOWN} causes.")
    extent = "That is every state" if is_exhaustive else "That is a sample; --limit sets its size"
    verdict_in_words = f"failed in {len(causes):,} of" if causes else "passed in"
    print_line(f"The check {verdict_in_words} {_states(count)}. {extent}.")
    if len(causes) == count:
        print_line("It failed even with nothing lost. It runs in a copy of the folder, so it must")
        print_line("name the folder's files by relative paths, and all others by absolute ones.")


def _states(count: int) -> str:
    return f"{count:,} state{'s' * (count != 1)}"


def _ending(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
