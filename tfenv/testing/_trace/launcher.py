"""Becomes strace, once it is bound to die with its parent and the parent has allowed it to trace.

This runs as a script with nothing but the standard library: `launcher.py LOG_LIMIT STRACE ARGS...`.
"""

import ctypes
import os
import resource
import signal
import sys

_PR_SET_PDEATHSIG = 1


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    # The kernel ends strace when the log reaches this size, and the program goes on untraced.
    _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
    limit = int(sys.argv[1]) if most == resource.RLIM_INFINITY else min(int(sys.argv[1]), most)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for number in signal.SIGXFSZ, signal.SIGTERM:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    if os.read(0, 1):
        os.execv(sys.argv[2], sys.argv[2:])


if __name__ == "__main__":
    main()
