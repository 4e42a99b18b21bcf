import os

import pytest

from tests.support.tracing import need_strace
from tfenv.testing._trace import session
from tfenv.testing._trace.tracer import own_processes


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The folder to record. What else is in `tmp_path` is outside it."""
    need_strace()
    # The servers of earlier tests are this process's children too, and are no part of this one.
    earlier = {*own_processes()} - {os.getpid()}
    monkeypatch.setattr(
        session, "own_processes", lambda: [pid for pid in own_processes() if pid not in earlier]
    )
    (tmp_path / "data").mkdir()
    return tmp_path / "data"
