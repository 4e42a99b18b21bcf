"""`faults`: run a program once for each of its calls, with that call failing, and then a check."""

import argparse
import contextlib
import os
import subprocess
import tempfile
from pathlib import Path
from typing import IO, NamedTuple

from tfenv.cli._checking import Check, Verdict, last_lines, print_refusal, progress
from tfenv.cli._output import FAILED, OK, USAGE, print_json, print_line
from tfenv.errors import FailedPreconditionError
from tfenv.testing._crash.causes import MOST_CAUSES_SHOWN
from tfenv.testing._crash.report import shown
from tfenv.testing._crash.trials import Failure, Plan, check_untouched_run
from tfenv.testing._source import Program
from tfenv.testing._trace.each_fault import Run, Runs
from tfenv.testing._trace.forks import in_words


class _Finding(NamedTuple):
    """A trial that failed. The check gives no `verdict` on a program that hung or crashed."""

    failure: Failure
    status: int | None
    ending: str
    errors: str
    verdict: Verdict | None

    def lines(self) -> list[str]:
        said = [f"  {line}" for line in self.errors.splitlines()]
        lines = [*self.failure.lines(), f"The program then {self.ending}{':' if said else '.'}"]
        return [*map(shown, lines), *said, *(self.verdict.lines() if self.verdict else ())]

    def as_json(self) -> dict[str, object]:
        verdict = self.verdict or Verdict(None, "", "")
        return {"report": "\n".join(self.lines()), "status": self.status, **verdict.as_json()}


def run_faults(arguments: argparse.Namespace) -> int:
    try:
        plan, findings, untested = _try_each(arguments)
    except OSError as error:
        print_refusal(error)
        return USAGE
    trials, is_all = len(plan.failures), len(plan.failures) == plan.possible
    if arguments.json:
        summary = {"trials": trials, "exhaustive": is_all and not untested, "failed": len(findings)}
        print_json({**summary, "failures": [finding.as_json() for finding in findings]})
    else:
        for number, finding in enumerate(findings[:MOST_CAUSES_SHOWN], 1):
            print_line(f"Failure {number} of {len(findings)}:")
            for line in *(f"  {each}" for each in finding.lines()), "":
                print_line(line)
        if more := len(findings[MOST_CAUSES_SHOWN:]):
            print_line(f"--json lists the other {more} failures.")
        verdict = (
            f"{len(findings):,} of {trials:,} trials failed"
            if findings
            else f"All {trials:,} trials passed"
        )
        extent = "" if is_all else f" Those are a sample of {plan.possible:,}: see --limit."
        if findings or not untested:
            print_line(f"{verdict}.{extent}")
    if untested:
        print_refusal(untested)
    return FAILED if findings else USAGE if untested else OK


def _try_each(arguments: argparse.Namespace) -> tuple[Plan, list[_Finding], OSError | None]:
    """The last result is the error that ended the trials, if one did."""
    with contextlib.ExitStack() as stack:
        output, errors = (stack.enter_context(tempfile.TemporaryFile(buffering=0)) for _ in "12")
        runs = Runs(
            arguments.folder,
            lambda copy: _call(arguments.program, copy, output, errors),
            arguments.timeout,
        )
        stack.callback(runs.close)
        check = Check(arguments.check, runs.folder, arguments.timeout, runs.has_other_owners)
        stack.enter_context(check)

        def judge(run: Run) -> Verdict | None:
            assert run.ending
            output.seek(0)
            with runs.guarding(run):
                return check.run(run.path, output.read(), TFENV_STATUS=str(run.ending.value))

        run, possible = runs.untouched()
        if run.ending and isinstance(run.ending.error, OSError):
            raise run.ending.error
        if not run.ending or run.ending.value != 0:
            said = f" ({text.splitlines()[-1]})" if (text := last_lines(errors)) else ""
            raise FailedPreconditionError(
                f"The program {_ending(runs, run)}{said}, though no call had failed. It runs in a"
                " copy of the folder, so a script that is outside needs an absolute path"
            )
        check_untouched_run(
            None, len(possible), "It runs in a copy of the folder: use relative paths"
        )
        if verdict := judge(run):
            verdict.refuse("even when no call does")
        plan, findings = Plan(possible, arguments.limit), []
        bar = stack.enter_context(progress(" trials", len(plan.failures)))
        try:
            for run in plan.trials(runs.failing):
                status = run.ending.value if run.ending else None
                has_ended = status is not None and status >= 0
                if (verdict := judge(run) if has_ended else None) or not has_ended:
                    failure = _without_tfenvs_line(run)
                    findings.append(
                        _Finding(failure, status, _ending(runs, run), last_lines(errors), verdict)
                    )
                bar.update()
        except FailedPreconditionError as error:
            return plan, findings, error
        return plan, findings, None


def _call(program: list[str], copy: Path, output: IO[bytes], errors: IO[bytes]) -> int:
    for file in output, errors:
        file.seek(0)
        file.truncate()
    environment = os.environ | {"PWD": str(copy)}
    return subprocess.call(
        program, cwd=copy, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=errors
    )


def _ending(runs: Runs, run: Run) -> str:
    if what := runs.mishap_in(run):
        return what
    assert run.ending
    if run.ending.error:
        return f"could not be started: {run.ending.error}"
    status: int = run.ending.value
    return "crashed: it " * (status < 0) + in_words(status)


def _without_tfenvs_line(run: Run) -> Failure:
    assert run.failure
    origin = run.failure.origin
    return run.failure._replace(
        origin=Program(origin.command) if isinstance(origin, Program) else None
    )
