"""The threads of the fake's S3 endpoint, which act only for a client that waits for them."""

import _thread
import os
import threading
from collections.abc import Callable

addresses: set[tuple[str, int]] = set()  # They listen at these.
idents: set[int] = set()
os.register_at_fork(after_in_child=idents.clear)


def is_current() -> bool:
    return _thread.get_ident() in idents


def start(work: Callable[[], object]) -> None:
    """Start a real thread, which `threading` does not list among a test's leftovers."""

    def run() -> None:
        idents.add(ident := _thread.get_ident())
        try:
            work()
        finally:
            idents.discard(ident)
            # To log a line makes a stand-in for the thread, which would be listed for ever.
            vars(threading)["_active"].pop(ident, None)

    _thread.start_new_thread(run, ())
