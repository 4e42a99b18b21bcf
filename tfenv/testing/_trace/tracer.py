"""Runs strace on some processes and their descendants."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import io
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence

import psutil

from tfenv.errors import FailedPreconditionError, OpError, ResourceExhaustedError
from tfenv.testing._trace import limits
from tfenv.testing._trace.log import RAW_CALLS

_RELAY = os.path.join(os.path.dirname(__file__), "relay.py")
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
    if tracer := _tracer_of("thread-self"):
        raise FailedPreconditionError(
            f"This process is traced already, by process {tracer}, and Linux allows one tracer."
            " Run it outside any debugger, strace or other record() block"
        )
    return strace


def own_processes() -> list[int]:
    return [os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))]


class Tracer:
    """The log has no name, so no other user can read it and no way of dying leaves it behind."""

    def __init__(self, strace: str, folder: str, terminal: str | None = None) -> None:
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        # Complaints go to a pipe that never blocks strace, since one may be that the disk is full.
        self._heard, self._complaints = map(io.FileIO, os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC), "rw")
        self._said = b""
        self._for_the_relay = [folder, terminal or "", strace]
        self._process: subprocess.Popen[bytes] | None = None

    def launch(self, calls: Iterable[str]) -> None:
        """Start the relay, which then waits for `attach`."""
        command = [sys.executable, "-I", "-S", _RELAY, str(self.log.fileno())]
        command += [str(limits.MOST_LOG_BYTES), *self._for_the_relay]
        command += ["-q", "-f", "-y", "-xx", "-ttt", "-s", str(limits.LONGEST_LOGGED_WRITE)]
        command += ["-e", "signal=none", "--pidns-translation"]
        # The question mark lets a call be missing, as many are on arm64 and in an older strace.
        for option, names in ("raw", RAW_CALLS), ("trace", calls):
            command += ["-e", f"{option}={','.join('?' + name for name in names)}"]
        self._process = subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=self._complaints,
            pass_fds=[self.log.fileno()],
            env={**os.environ, "LC_ALL": "C"},
            start_new_session=True,  # Ctrl-C is for the program.
        )

    def attach(self, pids: Sequence[int]) -> None:
        """Return once calls are being logged. The first process must keep making one that is."""
        process = self._process
        assert process and process.stdin
        if pids[0] == os.getpid():
            allow_tracer(process.pid)
        with process.stdin, contextlib.suppress(BrokenPipeError):
            process.stdin.write(" ".join(map(str, pids)).encode() + b"\n")

        def has_answered() -> bool:
            # strace logs nothing until it has attached to all. In this process, it logs this read.
            is_refused = f" {pids[0]})" in self._complaint()
            return is_refused or process.poll() is not None or self._log_bytes() > 0

        _wait_until(has_answered, _SECONDS_TO_ATTACH)
        if not _tracer_of("thread-self" if pids[0] == os.getpid() else pids[0]):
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
            self._signal(signal.SIGTERM)
            _wait_until(lambda: process.poll() is not None, _SECONDS_TO_DETACH)
        finally:
            self._signal(signal.SIGKILL)
            if process.stdin:
                process.stdin.close()
            process.wait()
            allow_tracer(0)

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
        status = self.status
        return FailedPreconditionError(
            f"strace ended before the block did, with status {status}, so the recording is not"
            f" whole. {self._complaint()}".strip()
        )

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    @property
    def status(self) -> int | None:
        return self._process.returncode if self._process else None

    def await_end(self) -> None:
        """Wait for strace to log the last of the processes, once they have all been ended."""
        _wait_until(
            lambda: not self._process or self._process.poll() is not None, _SECONDS_TO_ATTACH
        )

    def close(self) -> None:
        try:
            self.detach()
        finally:
            self.log.truncate(0)  # A forked child may still have it open.
            self.log.close()
            self._complaints.close()
            self._heard.close()

    def _signal(self, number: int) -> None:
        if self._process and self._process.poll() is None:
            os.killpg(self._process.pid, number)

    def _log_bytes(self) -> int:
        return os.fstat(self.log.fileno()).st_size

    def _complaint(self) -> str:
        self._said += self._heard.read(1 << 16) or b""
        return "; ".join(dict.fromkeys(os.fsdecode(self._said).splitlines()))


def _tracer_of(task: int | str) -> int:
    with open(f"/proc/{task}/status", "rb") as status:
        return int(re.findall(rb"TracerPid:\s*(\d+)", status.read())[0])


def allow_tracer(pid: int) -> None:
    """Let a process and its descendants trace this one. Without Yama, this call just fails."""
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, *map(ctypes.c_ulong, (pid, 0, 0, 0)))


def _wait_until(is_done: Callable[[], bool], seconds: float) -> None:
    """This uses neither `time.sleep` nor a clock, which the test may have faked."""
    for _ in range(round(seconds / _SECONDS_PER_POLL)):
        if is_done():
            return
        signal.sigtimedwait((), _SECONDS_PER_POLL)
