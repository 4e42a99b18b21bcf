"""Cleaning up after a dropped file, which the garbage collector may ask of any thread."""

from __future__ import annotations

import _thread
import contextlib
import sys
import threading
from collections.abc import Callable, Iterable, Iterator

from tfenv import _cancellation
from tfenv._interrupts import import_whole


class _ThisThread(_thread._local):
    # This is true while requests to some server cannot go on without this thread.
    holds_up_requests = False


this_thread = _ThisThread()


@contextlib.contextmanager
def holding_up_requests() -> Iterator[None]:
    before, this_thread.holds_up_requests = this_thread.holds_up_requests, True
    try:
        yield
    finally:
        this_thread.holds_up_requests = before


def clean_up(work: Callable[[], object]) -> None:
    """Do a finalizer's `work` now, or on a new thread if its requests would wait for this one."""
    if this_thread.holds_up_requests:
        threading.Thread(target=work, name="tfenv-clean-up", daemon=False).start()
    else:
        with _cancellation.shielded():  # A finalizer would swallow the cancellation of other work.
            work()


# It is given a message, and whether the file seemed to be whole.
Witness = Callable[[str, bool], None]
# A fake is here while it is the default Env. It hears of the files that are opened meanwhile.
witnesses: list[Witness] = []


@contextlib.contextmanager
def witnessing(witness: Witness) -> Iterator[None]:
    witnesses.append(witness)
    try:
        yield
    finally:
        witnesses.remove(witness)


def report_lost_work(
    message: str, also_to: Iterable[Witness] = (), *, is_whole: bool = False
) -> None:
    for witness in also_to:
        witness(message, is_whole)
    if sys.is_finalizing():  # Python can no longer import `logging`.
        print(message, file=sys.stderr)
    else:
        import_whole("logging")
        import logging

        logging.getLogger("tfenv").warning("%s", message)
