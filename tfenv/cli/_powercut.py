"""`powercut`: run a program once, and then a check on all that a power cut in it could leave."""

import argparse
import collections
import contextlib
import os
import queue
import signal
import subprocess
import sys
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from tfenv.cli._checking import Check, Verdict, print_refusal, progress
from tfenv.cli._output import FAILED, OK, USAGE, print_error, print_json, print_line
from tfenv.errors import FailedPreconditionError
from tfenv.testing._crash.causes import MOST_CAUSES_SHOWN, Cause, Findings, check_each
from tfenv.testing._crash.cuts import State
from tfenv.testing._trace.forks import in_words
from tfenv.testing._trace.printing import PLAIN_TERMINAL, Printout, printed_before
from tfenv.testing._trace.recording import FolderRecording, recording
from tfenv.testing._trace.scratch import Scratch

# A shell reports one of these for a server that it ran and that was stopped.
_STOPPED = {128 + each for each in (signal.SIGINT, signal.SIGKILL, signal.SIGTERM)}


def run_powercut(arguments: argparse.Namespace) -> int:
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            run = _record(arguments.folder, arguments.program)
        notices = [str(each.message) for each in caught if each.category is UserWarning]
        for notice in notices:
            print_error(f"warning: {notice}")
        findings = _check_each(run, arguments)
        if findings.at_start:
            findings.at_start.refuse("on the untouched folder, so no cut was tried")
    except OSError as error:
        print_refusal(error)
        return USAGE
    if arguments.json:
        summary = {"states": findings.states, "exhaustive": run.exhaustive}
        causes = [*map(_as_json, findings.causes)]
        print_json({**summary, "failed": findings.failed, "causes": causes, "warnings": notices})
    else:
        _print_causes(findings)
        extent = "No other is possible" if run.exhaustive else "Those are a sample: see --limit"
        print_line(f"{findings.summary()} {extent}.")
    return FAILED if findings.failed else OK


def _record(folder: str, program: list[str]) -> FolderRecording:
    with Printout() as printout, recording(folder, printout) as run:
        process = subprocess.Popen(program, stdout=printout.writer, env=os.environ | PLAIN_TERMINAL)
        try:
            for piece in printout.read():
                # Standard output is kept for the verdict, which does not depend on this echo.
                with contextlib.suppress(OSError, AttributeError):
                    sys.stderr.buffer.write(piece)
                    sys.stderr.flush()
            if (status := process.wait()) < 0 or status in _STOPPED:
                warnings.warn(f"The program {in_words(status)}", stacklevel=1)
            elif status:
                raise FailedPreconditionError(
                    f"The program {in_words(status)}; nothing was checked"
                )
        finally:
            process.terminate()
    return run


def _check_each(run: FolderRecording, arguments: argparse.Namespace) -> Findings[Verdict]:
    sampler, folder, jobs = (
        run._sample(arguments.limit, arguments.model),
        run._folder,
        arguments.jobs,
    )
    with contextlib.ExitStack() as stack:
        copies = stack.enter_context(contextlib.closing(run._new_copies()))
        check = Check(arguments.check, folder, arguments.timeout, copies.has_other_owners)
        stack.enter_context(check)
        free: queue.LifoQueue[Scratch] = queue.LifoQueue()
        for _ in range(jobs):
            free.put(scratch := copies.new_scratch())
            stack.callback(scratch.clear)
        pool = ThreadPoolExecutor(jobs)
        stack.callback(pool.shutdown, cancel_futures=True)
        stack.callback(check.stop)
        bar = stack.enter_context(progress(" states"))

        def in_a_copy(state: State) -> Verdict | None:
            scratch = free.get()
            try:
                return check.run(
                    scratch.path_of(state.snapshot[folder]), printed_before(state.marks)
                )
            finally:
                free.put(scratch)

        def verdict_of(future: Future[Verdict | None]) -> Verdict | None:
            verdict = future.result()
            copies.watch()
            return verdict

        def check_all(states: Iterable[State]) -> Iterator[tuple[State, Verdict | None]]:
            started: collections.deque[tuple[State, Future[Verdict | None]]] = collections.deque()
            ahead, failed = iter(states), 0
            bar.update()
            while True:
                while len(started) < 2 * jobs and (state := next(ahead, None)):
                    started.append((state, pool.submit(in_a_copy, state)))
                if not started:
                    return
                state, future = started.popleft()
                if verdict := verdict_of(future):
                    bar.set_postfix(failed=(failed := failed + 1), refresh=False)
                bar.update()
                yield state, verdict

        copies.watch()
        return check_each(
            sampler, lambda state: verdict_of(pool.submit(in_a_copy, state)), check_all
        )


def _as_json(cause: Cause[Verdict]) -> dict[str, object]:
    return {
        "states": cause.states,
        "report": cause.plainest.in_full(),
        "filesystems": cause.plainest.filesystems,
        "printed": printed_before(cause.plainest.marks).decode(errors="replace"),
        **cause.verdict.as_json(),
    }


def _print_causes(findings: Findings[Verdict]) -> None:
    for number, cause in enumerate(findings.causes[:MOST_CAUSES_SHOWN]):
        for line in *findings.heading(number), *(f"  {each}" for each in cause.verdict.lines()), "":
            print_line(line)
    if more := len(findings.causes[MOST_CAUSES_SHOWN:]):
        print_line(f"--json lists the other {more} causes.")
