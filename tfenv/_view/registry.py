"""Each scheme's class of view, and putting those in fsspec's registry for a while."""

from __future__ import annotations

import contextlib
import functools
import importlib
import threading
from collections.abc import Iterator
from typing import Any

from tfenv._view.bulk import BulkCalls
from tfenv._view.spellings import SPELLINGS, Spelling
from tfenv.env import Env
from tfenv.fs._backends import RealBackends
from tfenv.fs._interface import FileSystem
from tfenv.fs._log import logger
from tfenv.fs._schemes import family_of, row_of

# These options say how a caller will use a filesystem, and not where or as whom it connects.
_HARMLESS_OPTIONS = frozenset(
    {"asynchronous", "loop", "auto_mkdir", "use_listings_cache", "listings_expiry_time"}
)


class EnvFileSystem(BulkCalls):
    """One scheme of an Env, as an fsspec filesystem. `Env.as_fsspec` has the contract."""

    def __init__(self, *, tfenv_env: Env | None = None, **options: Any) -> None:
        super().__init__(tfenv_env=tfenv_env, **options)
        backends = self._env._files._backends
        if isinstance(backends, RealBackends):
            own = backends._options.get(family_of(self.protocol[0]), {})
            ignored = options.keys() - _HARMLESS_OPTIONS - self._address.keys()
            if names := tuple(sorted(name for name in ignored if own.get(name) != options[name])):
                _warn_of_ignored(self.protocol[0], names)

    def _backend_for(self, scheme: str) -> FileSystem | None:
        """Return what this view shows, if registering it for `scheme` means just that."""
        is_same = scheme in self.protocol and not self._address
        return self._env.get_file_system(self.protocol[0]) if is_same else None

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self._env, self.protocol[0], self._address, self._token)


@functools.cache
def _warn_of_ignored(scheme: str, names: tuple[str, ...]) -> None:
    logger.warning(
        "%s:// goes through an Env, which ignores the options %s that a library was given;"
        " put them in the Env's storage_options",
        scheme,
        ", ".join(names),
    )


@functools.cache
def _class_for(scheme: str) -> type[EnvFileSystem]:
    family, row = family_of(scheme), row_of(scheme)
    aliases = ("local",) if family == "file" else row.aliases if row else ()
    spelling = SPELLINGS.get(family, Spelling)
    members = {
        "protocol": tuple(dict.fromkeys((scheme, family, *aliases))),
        "root_marker": spelling.root_marker,
        "_spelling_class": spelling,
    }
    return type(EnvFileSystem.__name__, (EnvFileSystem,), members)


def view_of(env: Env, scheme: str) -> EnvFileSystem:
    env.get_file_system(scheme)  # An unknown scheme fails here, and not at the first use.
    return _class_for(scheme.lower())(tfenv_env=env)


def _restored(env: Env, scheme: str, address: dict[str, Any], token: str) -> EnvFileSystem:
    view = _class_for(scheme)(tfenv_env=env, **address)
    view._token = token
    return view


# fsspec can add to its registry but not remove, and its package hides the module of that name.
_classes: dict[str, type] = importlib.import_module("fsspec.registry")._registry
_lock = threading.Lock()
# Blocks on different threads may end in any order, so each scheme has a stack of classes.
_stacks: dict[str, list[type | None]] = {}


@contextlib.contextmanager
def in_fsspec_registry(env: Env) -> Iterator[None]:
    views = {
        scheme: type(EnvFileSystem.__name__, (_class_for(scheme),), {"_env": env})
        for scheme in env.registered_schemes()
        if scheme != "file"
    }
    with _lock:
        for scheme, view in views.items():
            _stacks.setdefault(scheme, [_classes.get(scheme)]).append(view)
            _classes[scheme] = view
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
