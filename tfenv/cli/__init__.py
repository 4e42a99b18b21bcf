"""The command line: `pytfenv`, or `python -m tfenv`."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator, Sequence

from tfenv.cli._arguments import parse
from tfenv.cli._output import FAILED, INTERRUPTED, OK, TERMINATED, USAGE, print_error
from tfenv.env import Env
from tfenv.errors import OpError

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. Return 0, 1 for a failed path or check, or 2 for wrong usage."""
    try:
        with _unwinding_on_sigterm():
            status = _run(sys.argv[1:] if argv is None else argv)
        print(end="", flush=True)
    except _Terminated:
        return TERMINATED
    except KeyboardInterrupt:
        return INTERRUPTED
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            print_error(f"cannot write the output: {error.strerror}")
        # The output is discarded, or the interpreter would write it again at exit and fail aloud.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    return status


class _Terminated(BaseException):
    pass


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Let a job scheduler's SIGTERM remove siblings and uploaded parts, as Ctrl-C does."""

    def stop(*details: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        raise _Terminated

    with contextlib.ExitStack() as undo:
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            with contextlib.suppress(ValueError):  # Only the main thread may handle signals.
                undo.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, stop))
        yield


def _run(words: Sequence[str]) -> int:
    try:
        arguments = parse(words)
        return int(arguments.run(Env.default(), arguments))
    except SystemExit as done:  # argparse exits after it prints help or a usage error.
        return USAGE if done.code else OK
    except OpError as error:
        print_error(error.message)
        return FAILED
