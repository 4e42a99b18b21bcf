import pytest

from tests.support.tracing import need_strace


@pytest.fixture
def folder(tmp_path):
    """The folder to record. What else is in `tmp_path` is outside it."""
    need_strace()
    (tmp_path / "data").mkdir()
    return tmp_path / "data"
