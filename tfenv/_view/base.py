"""What every part of a view needs: its Env, and the way from fsspec's paths to that Env's."""

from __future__ import annotations

import os
import threading
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import fsspec
import fsspec.asyn
import fsspec.config

from tfenv._view.options import check_for_filesystem, deciding, env_with
from tfenv._view.spellings import Spelling
from tfenv.env import Env
from tfenv.errors import FailedPreconditionError, InvalidArgumentError
from tfenv.fs._forwarding import backend_of
from tfenv.fs._interface import FileSystem
from tfenv.fs._local import LocalFileSystem
from tfenv.fs._ops.batches import map_side_by_side
from tfenv.fs._paths import scheme_of, split_scheme, to_text
from tfenv.fs._schemes import family_of

T = TypeVar("T")
R = TypeVar("R")

_tokens = weakref.WeakKeyDictionary[Env, str]()


class _NamingOptions(type(fsspec.AbstractFileSystem)):  # type: ignore[misc]
    """fsspec adds its configuration to a caller's options, and only the caller's may be heeded."""

    def __call__(cls, **options: Any) -> Any:
        return super().__call__(**{"tfenv_given": sorted(options), **options})


class ViewBase(fsspec.AbstractFileSystem, metaclass=_NamingOptions):  # type: ignore[misc]
    """Each scheme has a subclass. One that is in fsspec's registry also has an Env of its own.

    `_shown` is that Env, and `_env` does the work. They differ if a library has given options.
    """

    cachable = False
    protocol: ClassVar[tuple[str, ...]]
    _spelling_class: ClassVar[type[Spelling]]
    _shown: Env

    def __init__(
        self, *, tfenv_env: Env | None = None, tfenv_given: Sequence[str] = (), **options: Any
    ) -> None:
        super().__init__()
        self._shown, self._family = tfenv_env or self._shown, family_of(self.protocol[0])
        names = self._spelling_class.address_options
        self._address = {name: options[name] for name in names if options.get(name)}
        # A library may also build a view from another's `storage_options`, and add to those.
        usual = fsspec.config.apply_config(type(self), {})
        given = {k: v for k, v in options.items() if k in tfenv_given or usual.get(k) != v}
        self._given = deciding(given, names)
        # Credentials that come with the name of an account are for that account alone.
        account = self._address if self._family == "az" else {}
        wanted = self._given and {**account, **self._given}
        self._other_env = env_with(self._shown, self._family, wanted)
        is_real = isinstance(backend_of(self._shown.get_file_system("file")), LocalFileSystem)
        self._spelling = self._spelling_class(self.protocol, {**self._address, "is_real": is_real})
        self._token = _tokens.setdefault(self._shown, uuid.uuid4().hex)
        self.__dict__["_strip_protocol"] = self._name

    @property
    def _env(self) -> Env:
        other = self._other_env
        return (
            other if other and not self._shown._files.is_registered(self._family) else self._shown
        )

    @property
    def _fs_token(self) -> str:
        # fsspec and dask compare filesystems by this, and two Envs may hold different files.
        return str(fsspec.utils.tokenize(self._token, self.protocol[0], self._address, self._given))

    @property
    def fsid(self) -> str:
        return f"tfenv_{self._fs_token}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ViewBase) and self._fs_token == other._fs_token

    def __hash__(self) -> int:
        return hash(self._fs_token)

    def __repr__(self) -> str:
        return f"<fsspec view of {self.protocol[0]}:// in {type(self._env).__name__}>"

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        return cls._spelling_class(cls.protocol, {}).bare(to_text(path))

    @classmethod
    def _get_kwargs_from_urls(cls, path: str) -> dict[str, Any]:
        return cls._spelling_class.options_in(path)

    def _name(self, path: Any) -> Any:
        """Return a path as this view's results spell it."""
        if isinstance(path, list):
            return [self._name(each) for each in path]
        text = to_text(path)
        if (scheme := scheme_of(text)) and scheme not in self.protocol:
            reason = f"This filesystem serves {self.protocol[0]}://; use as_fsspec({scheme!r})"
            raise InvalidArgumentError(reason, filename=text)
        return self._spelling.name(
            self._env._files.resolve(text)[1] if scheme == "file" and "%" in text else text
        )

    def _url(self, path: Any) -> str:
        # This thread sends the Env's requests, so it cannot wait for one. The fake refuses too.
        if threading.current_thread() is fsspec.asyn.iothread[0]:
            raise FailedPreconditionError(
                "An Env cannot be called on fsspec's event loop, as fsspec.generic does;"
                " for rsync, use copy_tree(update=True)"
            )
        url = self._spelling.url(self._name(path))
        check_for_filesystem(self._shown, self._family, self._given, split_scheme(url)[1])
        return url

    def _resolve(self, path: Any) -> tuple[FileSystem, str]:
        return self._env._files.resolve(self._url(path))

    def unstrip_protocol(self, name: str) -> str:
        url = self._url(name)
        return url if scheme_of(url) else f"file://{url}"

    def _side_by_side(self, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return map_side_by_side(work, items, self._env._new_batch)


def is_one_path(path: object) -> bool:
    return isinstance(path, str | bytes | os.PathLike) or hasattr(path, "protocol")
