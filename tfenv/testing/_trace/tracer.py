"""Runs strace on this process and its descendants."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import io
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable

import psutil

from tfenv.errors import FailedPreconditionError, OpError, ResourceExhaustedError
from tfenv.testing._trace import limits
from tfenv.testing._trace.log import RAW_CALLS

_LAUNCHER = os.path.join(os.path.dirname(__file__), "launcher.py")
_PR_SET_PTRACER = 0x59616D61
_SECONDS_TO_ATTACH, _SECONDS_TO_DETACH, _SECONDS_PER_POLL = 60, 5, 0.001


def find_strace() -> str:
    """Return strace's path, or raise an error that says why nothing can be traced."""
    if sys.platform != "linux":
        raise FailedPreconditionError(
            "Recording a folder needs Linux and strace. Elsewhere, use FakeEnv.record()"
        )
    if not (strace := shutil.which("strace")):
        raise FailedPreconditionError(
            "Recording a folder needs strace, which is not on PATH. Install it with"
            " `apt install strace`, `dnf install strace` or `conda install -c conda-forge strace`"
        )
    if tracer := _tracer_of_this_thread():
        raise FailedPreconditionError(
            f"This process is traced already, by process {tracer}, and Linux allows one tracer."
            " Run it outside any debugger, strace or other record() block"
        )
    return strace


def own_processes() -> list[int]:
    return [os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))]


class Tracer:
    """The log has no name, so no other user can read it and no way of dying leaves it behind."""

    def __init__(self, strace: str) -> None:
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        # Complaints go to a pipe that never blocks strace, since one may be that the disk is full.
        self._heard, self._complaints = map(io.FileIO, os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC), "rw")
        self._said = b""
        self._strace = strace
        self._process: subprocess.Popen[bytes] | None = None

    def attach(self, pids: Iterable[int], calls: Iterable[str]) -> None:
        """Return once these calls are being logged."""
        command = [sys.executable, "-I", "-S", _LAUNCHER, str(limits.MOST_LOG_BYTES), self._strace]
        command += ["-q", "-f", "-y", "-xx", "-ttt", "-s", str(limits.LONGEST_LOGGED_WRITE)]
        command += ["-o", f"/proc/self/fd/{self.log.fileno()}", "-e", "signal=none"]
        # The question mark lets a call be missing, as many are on arm64 and in an older strace.
        for option, names in ("raw", RAW_CALLS), ("trace", calls):
            command += ["-e", f"{option}={','.join('?' + name for name in names)}"]
        for pid in pids:
            command += ["-p", str(pid)]
        process = self._process = subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=self._complaints,
            pass_fds=[self.log.fileno()],
            env={**os.environ, "LC_ALL": "C"},
            start_new_session=True,  # Ctrl-C is for the program.
        )
        _allow_tracer(process.pid)
        assert process.stdin
        with process.stdin, contextlib.suppress(BrokenPipeError):
            process.stdin.write(b"\n")

        def has_answered() -> bool:
            # strace logs nothing until it has attached to all, and then it logs this very read.
            is_refused = f" {os.getpid()})" in self._complaint()
            return is_refused or process.poll() is not None or self._log_bytes() > 0

        _wait_until(has_answered, _SECONDS_TO_ATTACH)
        if not _tracer_of_this_thread():
            raise FailedPreconditionError(
                f"strace could not trace this process ({self._complaint() or 'it said nothing'})."
                " It needs no root, but `sysctl kernel.yama.ptrace_scope` must be 0 or 1, a"
                " container must allow ptrace (`--cap-add SYS_PTRACE`), and the process must not"
                " have changed its user"
            )

    def detach(self) -> None:
        if not (process := self._process):
            return
        try:
            # An orderly exit passes on any signal that strace has caught for the program.
            process.terminate()
            _wait_until(lambda: process.poll() is not None, _SECONDS_TO_DETACH)
        finally:
            process.kill()
            process.wait()
            _allow_tracer(0)

    def check_room(self) -> None:
        """Raise if the log lacks lines because it had no room for them."""
        if self._process and self._process.returncode == -signal.SIGXFSZ:
            raise ResourceExhaustedError(
                f"The recording's log reached its limit of {limits.in_words(self._log_bytes())}."
                " It takes four bytes for each byte written, to any file, pipe or socket."
                " Record a shorter run"
            )
        if any(os.strerror(each) in self._complaint() for each in (errno.ENOSPC, errno.EDQUOT)):
            raise ResourceExhaustedError(
                "There is no room for the recording's log. Set TMPDIR to a larger place than this",
                filename=tempfile.gettempdir(),
            )

    def early_end(self) -> OpError:
        status = self._process and self._process.returncode
        return FailedPreconditionError(
            f"strace ended before the block did, with status {status}, so the recording is not"
            f" whole. {self._complaint()}".strip()
        )

    def close(self) -> None:
        try:
            self.detach()
        finally:
            self.log.truncate(0)  # A forked child may still have it open.
            self.log.close()
            self._complaints.close()
            self._heard.close()

    def _log_bytes(self) -> int:
        return os.fstat(self.log.fileno()).st_size

    def _complaint(self) -> str:
        self._said += self._heard.read(1 << 16) or b""
        return "; ".join(dict.fromkeys(os.fsdecode(self._said).splitlines()))


def _tracer_of_this_thread() -> int:
    with open("/proc/thread-self/status", "rb") as status:
        return int(re.findall(rb"TracerPid:\s*(\d+)", status.read())[0])


def _allow_tracer(pid: int) -> None:
    """Yama lets a child trace its parent only if named. Without Yama, this call just fails."""
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, *map(ctypes.c_ulong, (pid, 0, 0, 0)))


def _wait_until(is_done: Callable[[], bool], seconds: float) -> None:
    """This uses neither `time.sleep` nor a clock, which the test may have faked."""
    for _ in range(round(seconds / _SECONDS_PER_POLL)):
        if is_done():
            return
        select.select([], [], [], _SECONDS_PER_POLL)
