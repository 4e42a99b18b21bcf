"""Each scheme's class of view."""

from __future__ import annotations

import asyncio
import functools
import operator
import os
import weakref
from typing import Any, NoReturn

from tfenv._view.bulk import BulkCalls
from tfenv._view.spellings import SPELLINGS, Spelling
from tfenv.env import Env
from tfenv.errors import FailedPreconditionError, UnimplementedError
from tfenv.fs._backends import RealBackends
from tfenv.fs._interface import FileSystem
from tfenv.fs._schemes import family_of, row_of

# These options say how a caller will use a filesystem, and not where or as whom it connects.
_HARMLESS_OPTIONS = frozenset(
    {"asynchronous", "loop", "auto_mkdir", "use_listings_cache", "listings_expiry_time"}
)
_AWAITABLE = (
    *("info", "exists", "isdir", "isfile", "size", "sizes", "du", "ls", "find", "glob"),
    *("cat", "cat_file", "cat_ranges", "pipe", "pipe_file", "get", "get_file", "put", "put_file"),
    *("copy", "cp_file", "rm", "rm_file", "mkdir", "makedirs", "expand_path"),
)
_pickled_fakes = weakref.WeakValueDictionary[str, Env]()


class EnvFileSystem(BulkCalls):
    """One scheme of an Env, as an fsspec filesystem. `Env.as_fsspec` has the contract."""

    def __init__(self, *, tfenv_env: Env | None = None, **options: Any) -> None:
        super().__init__(tfenv_env=tfenv_env, **options)
        if options.get("asynchronous"):  # zarr, for one, asks for the awaitable forms.
            self.async_impl = self.asynchronous = True
            for name in _AWAITABLE:
                setattr(self, f"_{name}", functools.partial(asyncio.to_thread, getattr(self, name)))
        backends = self._env._files._backends
        if isinstance(backends, RealBackends):
            own = backends.options.get(family_of(self.protocol[0]), {})
            ignored = options.keys() - _HARMLESS_OPTIONS - self._address.keys()
            self._warn_of_ignored(name for name in ignored if own.get(name) != options[name])

    def _backend_for(self, scheme: str) -> FileSystem | None:
        """Return what this view shows, if registering it for `scheme` means just that."""
        is_same = scheme in self.protocol and not self._address
        return self._env.get_file_system(self.protocol[0]) if is_same else None

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"address": self._address, "token": self._token}
        if isinstance(self._env._files._backends, RealBackends):
            return operator.methodcaller("as_fsspec", self.protocol[0]), (self._env,), state
        # dask pickles its arguments to name its tasks, even if they never leave the process.
        _pickled_fakes[self._token] = self._env
        return _view_of_fake, (os.getpid(), self.protocol[0], self._token), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        EnvFileSystem.__init__(self, tfenv_env=self._env, **state["address"])
        self._token = state["token"]

    def to_dict(self, **options: Any) -> NoReturn:
        raise UnimplementedError("An Env cannot be written as JSON; pickle its view instead")


@functools.cache
def class_for(scheme: str) -> type[EnvFileSystem]:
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
    return class_for(scheme.lower())(tfenv_env=env)


def _view_of_fake(pid: int, scheme: str, token: str) -> EnvFileSystem:
    if pid != os.getpid() or (env := _pickled_fakes.get(token)) is None:
        raise FailedPreconditionError("The view of a FakeEnv works only in the process that has it")
    return view_of(env, scheme)
