import contextlib


@contextlib.contextmanager
def replaced(guard):
    yield
