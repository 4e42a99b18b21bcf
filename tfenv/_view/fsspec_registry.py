"""Putting an Env's views in fsspec's registry for a while."""

from __future__ import annotations

import contextlib
import importlib
import threading
from collections.abc import Iterator, Mapping

import fsspec

from tfenv._fork import freed_in_child
from tfenv._view.classes import EnvFileSystem, class_for
from tfenv.env import Env

# fsspec can add to its registry but not remove, and its package hides the module of that name.
_classes: dict[str, type] = importlib.import_module("fsspec.registry")._registry
_lock = freed_in_child(threading.Lock())
# Blocks on different threads may end in any order, so each scheme has a stack of classes.
_stacks: dict[str, list[type | None]] = {}


def in_fsspec_registry(env: Env) -> contextlib.AbstractContextManager[None]:
    views = {
        scheme: type(
            EnvFileSystem.__name__, (class_for(scheme),), {"_shown": env, "cachable": True}
        )
        for scheme in env.registered_schemes()
        if scheme != "file"
    }
    return registered(views)


def is_in_fsspec_registry(env: Env) -> bool:
    return getattr(_classes.get("s3"), "_shown", None) is env


@contextlib.contextmanager
def registered(views: Mapping[str, type]) -> Iterator[None]:
    with _lock:
        for scheme, view in views.items():
            _stacks.setdefault(scheme, [_classes.get(scheme)]).append(view)
            _classes[scheme] = view
        forget_chained_filesystems()
    try:
        yield
    finally:
        with _lock:
            for scheme, view in views.items():
                (stack := _stacks[scheme]).remove(view)
                if stack[-1] is None:
                    _classes.pop(scheme, None)
                else:
                    _classes[scheme] = stack[-1]
                if len(stack) == 1:
                    del _stacks[scheme]
            forget_chained_filesystems()


def forget_chained_filesystems() -> None:
    """Drop fsspec's cached wrappers, such as `simplecache::s3`, which hold what a scheme was."""
    kinds = [fsspec.AbstractFileSystem]
    for kind in kinds:
        kinds += kind.__subclasses__()
        for token, fs in list(kind._cache.items()):
            if not {"target_protocol", "remote_protocol", "fo"}.isdisjoint(fs.storage_options):
                kind._cache.pop(token, None)
