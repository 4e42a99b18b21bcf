"""Keeps the process sealed, or not, as the open blocks ask. They may end in any order."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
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
from tfenv.testing._seal import caches, environment, guards, native
from tfenv.testing._seal.patches import Patches


@dataclass(eq=False)
class _Block:
    """One that has no endpoint lifts the seal."""

    endpoint: Endpoint | None = None
    env: Env | None = None
    served: Served | None = None


class _Seal:
    """All that is changed in the process, to lead clients to one endpoint."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.block = _Block()
        with contextlib.ExitStack() as undo:
            before, self.steer_again = undo.enter_context(environment.leading_to(endpoint.url))
            undo.enter_context(registered(_views()))
            patches = undo.enter_context(Patches())
            guard = guards.install(patches, endpoint, before)
            native.install(patches, guard)
            undo.enter_context(caches.kept_apart(patches, endpoint.url))
            undo.callback(setattr, endpoint, "served", None)
            self.undo = undo.pop_all().close

    def serve(self, block: _Block) -> None:
        if block is not self.block:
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
    endpoint = _blocks[-1].endpoint if _blocks and all(each.endpoint for each in _blocks) else None
    if _seal and _seal.endpoint is not endpoint:
        old, _seal = _seal, None
        old.undo()
    if endpoint:
        _seal = _seal or _Seal(endpoint)
        _seal.serve(_blocks[-1])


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
