"""Each scheme's class of view."""

from __future__ import annotations

import asyncio
import functools
import inspect
import operator
import os
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from tfenv._view.bulk import BulkCalls
from tfenv._view.options import ATTRIBUTES, check_for_call, deciding, is_real
from tfenv._view.spellings import SPELLINGS, Spelling
from tfenv.env import Env
from tfenv.errors import FailedPreconditionError, UnimplementedError
from tfenv.fs._interface import FileSystem
from tfenv.fs._schemes import family_of, row_of

_AWAITABLE = (
    *("info", "exists", "isdir", "isfile", "size", "sizes", "du", "ls", "find", "glob"),
    *("cat", "cat_file", "cat_ranges", "pipe", "pipe_file", "get", "get_file", "put", "put_file"),
    *("copy", "cp_file", "rm", "rm_file", "mkdir", "makedirs", "expand_path"),
)
_pickled_fakes = weakref.WeakValueDictionary[str, Env]()


def _checking(name: str, *more: str) -> Callable[..., Any]:
    """Make one of the view's calls refuse the options that it would otherwise drop.

    It heeds those in its signature, and `more`.
    """
    method = getattr(BulkCalls, name)
    heeded = {*inspect.signature(method).parameters, *more}

    @functools.wraps(method)
    def checked(self: EnvFileSystem, /, *arguments: Any, **options: Any) -> Any:
        # To a web server, `headers` are those of a request, which may say who sends it.
        known = heeded - {"headers"} if self._family == "http" else heeded
        # A bucket has no permissions, and pathlib's default asks for none.
        if name == "mkdir" and (self._has_buckets or options.get("mode") == 0o777):
            options.pop("mode", None)
        check_for_call(self._env, self._family, name, deciding(options, known))
        return method(self, *arguments, **options)

    return checked


class EnvFileSystem(BulkCalls):
    """One scheme of an Env, as an fsspec filesystem. `Env.as_fsspec` has the contract."""

    open = _checking("open", "version_id", *ATTRIBUTES)
    pipe_file = _checking("pipe_file", *ATTRIBUTES)
    put, put_file = (
        _checking("put", "mode", *ATTRIBUTES),
        _checking("put_file", "mode", *ATTRIBUTES),
    )
    cat_file, cat_ranges = _checking("cat_file", "version_id"), _checking("cat_ranges")
    get, get_file = _checking("get"), _checking("get_file")
    copy, cp_file = _checking("copy"), _checking("cp_file")
    mv, rm, mkdir = _checking("mv"), _checking("rm"), _checking("mkdir")

    def __init__(self, *, tfenv_env: Env | None = None, **options: Any) -> None:
        super().__init__(tfenv_env=tfenv_env, **options)
        if options.get("asynchronous"):  # zarr, for one, asks for the awaitable forms.
            self.async_impl = self.asynchronous = True
            for name in _AWAITABLE:
                setattr(self, f"_{name}", functools.partial(asyncio.to_thread, getattr(self, name)))

    def sign(self, path: Any, expiration: int = 100, **options: Any) -> str:
        return self._env.signed_url(self._url(path), expires=expiration, **options)

    def _backend_for(self, scheme: str) -> FileSystem | None:
        """Return what this view shows, if registering it for `scheme` means just that."""
        is_same = scheme in self.protocol and not (self._address or self._given)
        return self._env.get_file_system(self.protocol[0]) if is_same else None

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"address": self._address | self._given, "token": self._token}
        if is_real(self._shown):
            return operator.methodcaller("as_fsspec", self.protocol[0]), (self._shown,), state
        # dask pickles its arguments to name its tasks, even if they never leave the process.
        _pickled_fakes[self._token] = self._shown
        return _view_of_fake, (os.getpid(), self.protocol[0], self._token), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        options = state["address"]
        EnvFileSystem.__init__(self, tfenv_env=self._shown, tfenv_given=options, **options)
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
