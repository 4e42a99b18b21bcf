"""Becomes strace, once it is bound to die with its parent and the parent has allowed it to trace.

This runs as a script with nothing but the standard library: `launcher.py LOG_LIMIT STRACE ARGS...`.
"""

import ctypes
import os
import resource
import sys

# Importing `signal` would add a tenth to the start of each recording.
_PR_SET_PDEATHSIG, _SIGKILL, _SIGTERM, _SIGXFSZ = 1, 9, 15, 25


def main() -> None:
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(_SIGKILL))
    # The kernel ends strace when the log reaches this size, and the program goes on untraced.
    _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
    limit = int(sys.argv[1]) if most == resource.RLIM_INFINITY else min(int(sys.argv[1]), most)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for number in _SIGXFSZ, _SIGTERM:  # Python ignores the first, and the program may the second.
        libc.signal(number, None)
        libc.sigrelse(number)
    if os.read(0, 1):
        os.execv(sys.argv[2], sys.argv[2:])


if __name__ == "__main__":
    main()
