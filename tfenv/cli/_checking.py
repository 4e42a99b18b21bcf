"""Runs the user's check, a shell command, in a copy of the folder."""

import collections
import contextlib
import functools
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple, NoReturn, Self

from tqdm import tqdm

from tfenv.cli._output import print_error
from tfenv.errors import FailedPreconditionError, OpError, from_os_error, redact
from tfenv.testing._trace.forks import in_words
from tfenv.testing._trace.real_folder import mount_over
from tfenv.testing._trace.recording import why_mounting_fails

_MOST_OUTPUT_LINES, _LONGEST_OUTPUT_LINE = 20, 1000
_COULD_NOT_RUN = (126, 127)


class Verdict(NamedTuple):
    """How a check failed. It has no `status` if it ran out of time."""

    status: int | None
    output: str
    ending: str

    def lines(self) -> list[str]:
        heading = f"The check {self.ending}{':' if self.output else '.'}"
        return [heading, *(f"  {line}" for line in self.output.splitlines())]

    def as_json(self) -> dict[str, object]:
        return {"check_status": self.status, "check_output": self.output}

    def refuse(self, where: str) -> NoReturn:
        """Raise for a check that fails where it must pass."""
        if self.status in _COULD_NOT_RUN:
            raise FailedPreconditionError(
                f"The check cannot be run ({self.output}). It starts in a copy of the folder, so a"
                " script that is outside needs an absolute path"
            )
        said = f" ({self.output.splitlines()[-1]})" if self.output else ""
        raise FailedPreconditionError(f"The check fails {where}. It {self.ending}{said}")


class Check:
    """Several threads may run it at once. Leaving its `with` block kills what still runs."""

    def __init__(self, command: str, folder: str, timeout: float, has_other_owners: bool) -> None:
        self._command, self._folder, self._timeout = command, folder, timeout
        self._can_mount = not why_mounting_fails(folder)
        self._place = tempfile.TemporaryDirectory(prefix="tfenv-check-")
        # A check may run as the folder's owner. No other user can guess a file's name here.
        os.chmod(self._place.name, 0o711 if has_other_owners else 0o700)
        self._running: set[int] = set()
        self._is_stopped = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.stop()
        self._place.cleanup()

    def stop(self) -> None:
        self._is_stopped = True
        for pid in [*self._running]:
            _kill_group(pid)

    def run(self, copy: Path, printed: bytes, **variables: str) -> Verdict | None:
        # A pipe would keep this waiting for anything that the check has left running.
        with (
            tempfile.NamedTemporaryFile(dir=self._place.name, buffering=0) as file,
            tempfile.TemporaryFile() as output,
        ):
            file.write(printed)
            os.chmod(file.name, 0o644)
            variables |= {"TFENV_OUTPUT": file.name, "PWD": str(copy)}
            if (status := self._call(copy, variables, output)) == 0:
                return None
            ending = f"had not ended after {self._timeout:g} seconds"
            return Verdict(
                status, last_lines(output), ending if status is None else in_words(status)
            )

    def _call(self, copy: Path, variables: dict[str, str], output: IO[bytes]) -> int | None:
        mount = functools.partial(mount_over, self._folder, str(copy))
        process = subprocess.Popen(
            self._command,
            shell=True,
            cwd=copy,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            preexec_fn=mount if self._can_mount else None,
        )
        self._running.add(process.pid)
        try:
            return None if self._is_stopped else _wait_for(process, self._timeout)
        finally:
            _kill_group(process.pid)  # A server that it left would be in the next check's way.
            self._running.discard(process.pid)
            process.wait()


def _wait_for(process: subprocess.Popen[bytes], seconds: float) -> int | None:
    """`wait(timeout)` polls, ever more slowly, and so would add to the time of each check."""
    is_late = threading.Event()

    def end_it() -> None:
        is_late.set()
        _kill_group(process.pid)

    timer = threading.Timer(seconds, end_it)
    timer.daemon = True
    timer.start()
    try:
        status = process.wait()
    finally:
        timer.cancel()
    return None if is_late.is_set() else status


def last_lines(output: IO[bytes]) -> str:
    output.seek(0)
    lines = collections.deque(output, _MOST_OUTPUT_LINES)
    texts = (line[:_LONGEST_OUTPUT_LINE].decode(errors="replace").rstrip() for line in lines)
    return redact("\n".join(texts))


@contextlib.contextmanager
def progress(unit: str, total: int | None = None) -> Iterator["tqdm[NoReturn]"]:
    is_watched = bool(sys.stderr and sys.stderr.isatty())
    with tqdm(desc="checked", unit=unit, total=total, disable=not is_watched, leave=False) as bar:
        yield bar


def print_refusal(error: OSError) -> None:
    known = error if isinstance(error, OpError) else from_os_error(error, error.filename)
    for line in known.message.splitlines():
        print_error(line)


def _kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
