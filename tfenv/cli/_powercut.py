"""`powercut`: run a program once, and then a check on all that a power cut in it could leave."""

import argparse
import collections
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from tfenv.cli._output import FAILED, OK, USAGE, print_error, print_json, print_line
from tfenv.errors import FailedPreconditionError, OpError, from_os_error, redact
from tfenv.testing._crash.causes import Cause, Causes
from tfenv.testing._crash.cuts import State, whole_state
from tfenv.testing._trace.printing import PLAIN_TERMINAL, Printout, printed_before
from tfenv.testing._trace.recording import FolderRecording, FolderState, recording

_MOST_CAUSES_SHOWN = 10
_MOST_OUTPUT_LINES, _LONGEST_OUTPUT_LINE = 20, 1000
_COULD_NOT_RUN = (126, 127)


class Failure(NamedTuple):
    state: FolderState
    status: int
    output: str


def run_powercut(arguments: argparse.Namespace) -> int:
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            run = _record(arguments.folder, arguments.program)
        notices = [str(each.message) for each in caught if each.category is UserWarning]
        folder = re.escape(os.path.abspath(arguments.folder))
        if re.search(rf"(?<![\w.-]){folder}(?![\w.-])", arguments.check):
            notices.append("The check names the real folder, which no power cut has touched")
        for notice in notices:
            print_error(f"warning: {notice}")
        count, causes = _check_each(run, arguments.check, arguments.limit)
    except OSError as error:
        known = error if isinstance(error, OpError) else from_os_error(error, error.filename)
        print_error(known.message)
        return USAGE
    failed = sum(cause.states for cause in causes)
    if arguments.json:
        summary = {"states": count, "exhaustive": run.exhaustive, "failed": failed}
        print_json({**summary, "causes": [*map(_as_json, causes)], "warnings": notices})
    else:
        _print_causes(causes)
        verdict = f"failed in {failed:,} of" if failed else "passed in"
        extent = "No other is possible" if run.exhaustive else "Those are a sample: see --limit"
        print_line(f"The check {verdict} {_states(count)}. {extent}.")
    return FAILED if failed else OK


def _record(folder: str, program: list[str]) -> FolderRecording:
    with Printout() as printout, recording(folder, printout) as run:
        process = subprocess.Popen(program, stdout=printout.writer, env=os.environ | PLAIN_TERMINAL)
        try:
            for piece in printout.read():
                # Standard output is kept for the verdict, which does not depend on this echo.
                with contextlib.suppress(OSError, AttributeError):
                    sys.stderr.buffer.write(piece)
                    sys.stderr.flush()
            if status := process.wait():
                raise FailedPreconditionError(f"The program {_ending(status)}; nothing was checked")
        finally:
            process.terminate()
    return run


def _check_each(run: FolderRecording, check: str, limit: int) -> tuple[int, list[Cause[Failure]]]:
    journal, count, failed = run._finished_journal(), 0, 0
    assert journal
    is_watched = bool(sys.stderr and sys.stderr.isatty())
    with (
        tempfile.TemporaryDirectory(prefix="tfenv-check-") as place,
        tqdm(desc="checked", unit=" states", disable=not is_watched, leave=False) as bar,
        run._restoring() as restore,
    ):

        def try_out(state: State) -> Failure | None:
            return _check(restore(state), check, Path(place, "printed"))

        causes = Causes(journal, try_out)
        for state in run._sample(limit):
            count += 1
            if failure := try_out(state):
                if not failed and failure.status in _COULD_NOT_RUN:
                    _refuse_if_it_cannot_run(try_out(whole_state(journal)))
                causes.add(state.report, failure)
                bar.set_postfix(failed=(failed := failed + 1), refresh=False)
            bar.update()
    return count, causes.found()


def _check(state: FolderState, check: str, printed: Path) -> Failure | None:
    printed.write_bytes(printed_before(state.marks))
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
        if not status:
            return None
        output.seek(0)
        lines = collections.deque(output, _MOST_OUTPUT_LINES)
    text = "\n".join(line.rstrip()[:_LONGEST_OUTPUT_LINE] for line in lines)
    return Failure(state, status, redact(text))


def _refuse_if_it_cannot_run(at_the_end: Failure | None) -> None:
    if at_the_end and at_the_end.status in _COULD_NOT_RUN:
        raise FailedPreconditionError(
            f"The check cannot be run ({at_the_end.output}). It starts in a copy of the folder, so"
            " a script that is outside needs an absolute path"
        )


def _as_json(cause: Cause[Failure]) -> dict[str, object]:
    state, status, output = cause.verdict
    return {
        "states": cause.states,
        "report": str(state),
        "printed": printed_before(state.marks).decode(errors="replace"),
        "check_status": status,
        "check_output": output,
    }


def _print_causes(causes: list[Cause[Failure]]) -> None:
    for number, cause in enumerate(causes[:_MOST_CAUSES_SHOWN], 1):
        state, status, output = cause.verdict
        print_line(f"Cause {number} of {len(causes)}, in {_states(cause.states)}. The plainest:")
        for line in str(state).splitlines():
            print_line(f"  {line}")
        if state._mapped:
            print_line("  If the check needs such a change, this failure may not be a real one.")
        elif not cause.plainest.damages:
            print_line("  So no sync can mend this: the work is not atomic, or the check is wrong.")
        print_line(f"  The check {_ending(status)}{':' if output else '.'}")
        for line in output.splitlines():
            print_line(f"    {line}")
        print_line("")
    if len(causes) > _MOST_CAUSES_SHOWN:
        print_line(f"--json lists the other {len(causes) - _MOST_CAUSES_SHOWN} causes.")


def _states(count: int) -> str:
    return f"{count:,} state{'s' * (count != 1)}"


def _ending(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
