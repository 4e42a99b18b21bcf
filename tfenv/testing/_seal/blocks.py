"""Keeps the process sealed, or not, as the open blocks ask. They may end in any order."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tfenv._fork import freed_in_child
from tfenv._view.classes import EnvFileSystem, class_for
from tfenv._view.fsspec_registry import forget_chained_filesystems, registered
from tfenv.env import Env
from tfenv.errors import FailedPreconditionError, InvalidArgumentError
from tfenv.fs._schemes import SCHEMES
from tfenv.testing._s3.endpoint import Endpoint, Served
from tfenv.testing._s3.serving import main_endpoint
from tfenv.testing._seal import caches, environment, guards, native, workers
from tfenv.testing._seal.patches import Patches


@dataclass(eq=False)
class _Block:
    """One that has no endpoint lifts the seal."""

    endpoint: Endpoint | guards.Elsewhere | None = None
    env: Env | None = None
    served: Served | None = None
    only_refuses: bool = False


class _Seal:
    """All that is changed in the process, to lead clients to one endpoint."""

    def __init__(self, endpoint: Endpoint | guards.Elsewhere, only_refuses: bool) -> None:
        self.endpoint, self.only_refuses = endpoint, only_refuses
        self.block = _Block()
        self.steer_again: Callable[[], None] = lambda: None
        url = endpoint.url
        with contextlib.ExitStack() as undo:
            patches = undo.enter_context(Patches())
            if only_refuses:
                guard: guards.Guard = guards.Fence(endpoint, environment.now())
            else:
                before, self.steer_again = undo.enter_context(environment.leading_to(url))
                guard = guards.Guard(endpoint, before)
                undo.enter_context(registered(_views()))
                undo.enter_context(caches.kept_apart(patches, url))
                workers.install(patches, functools.partial(_run_sealed, os.getpid(), url), url)
            guard.install(patches)
            native.install(patches, guard)
            undo.callback(setattr, endpoint, "served", None)
            self.undo = undo.pop_all().close

    def serve(self, block: _Block) -> None:
        if block is not self.block and not self.only_refuses:
            self.block, self.endpoint.served = block, block.served
            caches.forget_contents()
            forget_chained_filesystems()


_lock = freed_in_child(threading.RLock())
_blocks: list[_Block] = []
_seal: _Seal | None = None


def serving(env: Env, served: Served) -> contextlib.AbstractContextManager[None]:
    """Seal the process for a block, in which clients reach this fake."""
    return _open(_Block(main_endpoint(), env, served))


def sealed(real_cloud: bool = False) -> contextlib.AbstractContextManager[None]:
    """Seal the process once for many fakes, and before the simulator replaces anything.

    With `real_cloud`, leave it unsealed, whatever the blocks around this one and inside it ask.
    """
    if not isinstance(real_cloud, bool):
        raise InvalidArgumentError(f"real_cloud must be True or False, not {real_cloud!r}")
    return _open(_Block(None if real_cloud else main_endpoint()))


def fenced() -> contextlib.AbstractContextManager[None]:
    """Refuse the real stores for a block, and change no setting. Any other block overrules this."""
    return _open(_Block(main_endpoint(), only_refuses=True))


def _run_sealed(
    pid: int, url: str, function: Callable[..., object], /, *args: object, **more: object
) -> object:
    """Run a pool's task. A thread, or a process that began in the block, is sealed already."""
    if os.getpid() == pid or os.getenv("AWS_ENDPOINT_URL") == url:
        return function(*args, **more)
    with _lock:  # A worker that was forked while the seal was lifted never leaves that block.
        _blocks[:] = [each for each in _blocks if each.endpoint]
    with _open(_Block(guards.Elsewhere(url))):
        return function(*args, **more)


@contextlib.contextmanager
def _open(block: _Block) -> Iterator[None]:
    try:
        with _lock:
            _blocks.append(block)
            _settle()
        yield
    finally:
        with _lock:
            _blocks.remove(block)
            _settle()


def _settle() -> None:
    global _seal
    blocks = [each for each in _blocks if not each.only_refuses] or _blocks
    block = blocks[-1] if blocks and all(each.endpoint for each in blocks) else _Block()
    if _seal and (_seal.endpoint, _seal.only_refuses) != (block.endpoint, block.only_refuses):
        old, _seal = _seal, None
        old.undo()
    if block.endpoint:
        _seal = _seal or _Seal(block.endpoint, block.only_refuses)
        _seal.serve(block)


def steer_again() -> None:
    """Put back the seal's variables, which code that knows nothing of the fake may have changed."""
    with _lock:
        if _seal:
            _seal.steer_again()


def undo_what_mocks_restored() -> None:
    """A mock that began inside a block and ended after it has put the seal's settings back."""
    with _lock:
        if _seal is None:
            environment.restore_again()


def _served_env(view: object) -> Env:
    if _seal is None or _seal.block.env is None:
        raise FailedPreconditionError(
            "This filesystem was made while a FakeEnv was the default Env, and has outlived that"
            " block; make a new one"
        )
    return _seal.block.env


@functools.cache
def _views() -> dict[str, type]:
    """Return fsspec's classes for GCS and Azure, which show whichever fake is being served."""
    members: dict[str, Any] = {"_shown": property(_served_env, lambda view, env: None)}
    schemes = [name for family in ("gs", "az") for name in (family, *SCHEMES[family].aliases)]
    return {name: type(EnvFileSystem.__name__, (class_for(name),), members) for name in schemes}
