"""Finds the variables of the test for which a call on a fake is made, from whichever thread."""

from __future__ import annotations

import sys
import threading
from collections.abc import Container, Iterator

from tfenv.testing._crash.variables import Variable, variables_holding
from tfenv.testing._source import frame_of


def callers_variables(ids: Container[int], test_thread: int) -> Iterator[Variable]:
    """A worker, or the endpoint's thread, makes its call for the test's thread."""
    if threading.get_ident() != test_thread:
        yield from variables_holding(ids, frame_of(test_thread))
    yield from variables_holding(ids, sys._getframe())
