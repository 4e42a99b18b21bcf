"""A view's calls on many paths, which run side by side."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import posixpath
from collections.abc import Callable
from typing import Any

import fsspec
from fsspec.callbacks import DEFAULT_CALLBACK
from fsspec.core import has_magic

from tfenv._view.base import is_one_path
from tfenv._view.single import SingleFiles, with_parents
from tfenv.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError, OpError
from tfenv.fs import _paths
from tfenv.fs._objects.names import ancestors
from tfenv.fs._ops import trees

_Pairs = list[tuple[str, str]]
# A transfer of a large file holds many megabytes, so fewer of these run at once.
_TRANSFERS_AT_ONCE = 16


class _Planner:
    """Stands in for a view in fsspec's `copy`, `get` and `put`, to learn what would go where."""

    def __init__(self, view: BulkCalls) -> None:
        self._view = view
        self.pairs: _Pairs = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._view, name)

    def cp_file(self, src: str, dst: str, **options: Any) -> None:
        self.pairs.append((src, dst))

    get_file = put_file = cp_file


class BulkCalls(SingleFiles):
    def cat(
        self, path: Any, recursive: bool = False, on_error: str = "raise", **options: Any
    ) -> Any:
        if recursive:
            tops = self.expand_path(path)
            names = sorted({name for top in tops for name in self.find(top)})
        else:
            names = self.expand_path(path) if path != [] else []
        if is_one_path(path) and names == [self._name(path)]:
            return self.cat_file(path, **options)
        read = functools.partial(self._outcome, on_error, self.cat_file, **options)
        found = zip(names, self._side_by_side(read, names), strict=True)
        return {name: got for name, got in found if on_error != "omit" or isinstance(got, bytes)}

    def cat_ranges(
        self,
        paths: list[Any],
        starts: Any,
        ends: Any,
        max_gap: int | None = None,
        on_error: str = "return",
        **options: Any,
    ) -> list[Any]:
        starts, ends = (
            each if isinstance(each, list) else [each] * len(paths) for each in (starts, ends)
        )
        ranges = list(zip(paths, starts, ends, strict=True))
        return self._side_by_side(
            lambda each: self._outcome(on_error, self.cat_file, *each), ranges
        )

    @staticmethod
    def _outcome(on_error: str, read: Callable[..., bytes], *arguments: Any, **options: Any) -> Any:
        try:
            return read(*arguments, **options)
        except OpError as error:
            # Only absence is omitted, since a refusal would look like it.
            if on_error == "raise" or (on_error == "omit" and not isinstance(error, NotFoundError)):
                raise
            return error

    def pipe(self, path: Any, value: Any = None, **options: Any) -> None:
        items = list(path.items()) if isinstance(path, dict) else [(path, value)]
        self._side_by_side(lambda item: self.pipe_file(*item, **options), items)

    def copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        **options: Any,
    ) -> None:
        def copy_one(src: str, dst: str, callback: Any) -> None:
            with contextlib.suppress(*[NotFoundError] * (on_error == "ignore")):
                self.cp_file(src, dst)

        pairs = self._plan("copy", path1, path2, recursive, maxdepth)
        self._transfer(copy_one, pairs, self.isfile)

    def get(
        self,
        rpath: Any,
        lpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        pairs = self._plan("get", rpath, lpath, recursive, maxdepth)
        self._transfer(functools.partial(self.get_file, **options), pairs, self.isfile, callback)

    def put(
        self,
        lpath: Any,
        rpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        pairs = self._plan("put", lpath, rpath, recursive, maxdepth)
        self._transfer(functools.partial(self.put_file, **options), pairs, os.path.isfile, callback)

    def _plan(self, call: str, src: Any, dst: Any, recursive: bool, maxdepth: int | None) -> _Pairs:
        src, dst = (_paths.to_text(each) if is_one_path(each) else each for each in (src, dst))
        if call != "put" and isinstance(src, str) and has_magic(src) and self.isfile(src):
            # fsspec would take this name for a pattern, and so `dst` for a directory.
            is_into = dst.endswith("/") or (os.path.isdir if call == "get" else self.isdir)(dst)
            return [(src, _paths.join(dst, _paths.split(src)[1]) if is_into else dst)]
        planner = _Planner(self)
        method = getattr(fsspec.AbstractFileSystem, call)
        method(planner, src, dst, recursive=recursive, maxdepth=maxdepth)
        return planner.pairs

    def _transfer(
        self,
        transfer: Callable[..., None],
        pairs: _Pairs,
        is_file: Callable[[str], bool],
        callback: Any = DEFAULT_CALLBACK,
    ) -> None:
        def run(src: str, dst: str) -> None:
            with callback.branched(src, dst) as child:
                transfer(src, dst, callback=child)

        # A directory comes with what is copied into it, so a store gets a marker only for the top.
        implied = {each for _, dst in pairs for each in ancestors(_paths.to_text(dst))}
        if pairs and pairs[0][1] in implied:
            transfer(*pairs[0], callback=DEFAULT_CALLBACK)
        # A store may have a file with a directory's name, and that must not be dropped unsaid.
        parents = [pair for pair in pairs[1:] if pair[1] in implied]
        are_files = self._side_by_side(is_file, [src for src, _ in parents])
        pairs = [(src, dst) for src, dst in pairs if dst not in implied]
        callback.set_size(len(pairs))
        with self._env._new_batch(self._threads_for(pairs)) as batch:
            for pair in pairs:
                batch.start(functools.partial(run, *pair), lambda _: callback.relative_update(1))
        for src, dst in itertools.compress(parents, are_files):
            transfer(src, dst, callback=DEFAULT_CALLBACK)

    def _threads_for(self, pairs: _Pairs) -> int:
        """Keep the given order if a name is used twice, as when files are rotated."""
        spelled = (_paths.to_text(path) for pair in pairs for path in pair)
        names = {self._spelling.bare(path) for path in spelled}
        return min(len(pairs), _TRANSFERS_AT_ONCE) if len(names) == 2 * len(pairs) else 1

    def mv(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        """Rename each file. fsspec would copy and then delete, and so lose a move into itself."""
        if is_one_path(path1) and is_one_path(path2) and maxdepth is None:
            is_into = _paths.to_text(path2).endswith("/") or self.isdir(path2)
            if self._name(path1) == self._name(path2):
                return
            if not is_into and not self._is_pattern(self._name(path1)):
                self._rename((path1, path2))
                return
        pairs = self._plan("copy", path1, path2, recursive, maxdepth)
        if not pairs:
            raise FailedPreconditionError("Moving a directory into another needs recursive=True")
        is_tree = self._side_by_side(self._is_real_directory, [src for src, _ in pairs])
        directories = [pair for pair, flag in zip(pairs, is_tree, strict=True) if flag]
        files = [pair for pair, flag in zip(pairs, is_tree, strict=True) if not flag]
        with self._env._new_batch(self._threads_for(files)) as batch:
            for pair in files:
                batch.start(functools.partial(self._rename, pair), lambda _: None)
        for src, dst in sorted(directories, reverse=True):
            self._env.recursively_create_dir(self._url(dst))
            self._remove_if_empty(src)

    def _is_real_directory(self, path: str) -> bool:
        fs, url = self._resolve(path)
        return fs.read_link(url) is None and trees.is_directory(fs, url)

    def _rename(self, pair: tuple[Any, Any]) -> None:
        src, (fs, dst) = self._url(pair[0]), self._resolve(pair[1])
        with_parents(fs, dst, lambda: self._env.rename_file(src, dst), needs=(fs, src))

    def _remove_if_empty(self, path: str) -> None:
        with contextlib.suppress(NotFoundError, FailedPreconditionError, InvalidArgumentError):
            self.rmdir(path)

    def rm(
        self, path: Any, recursive: bool = False, maxdepth: int | None = None, **options: Any
    ) -> None:
        given = [path] if is_one_path(path) else list(path)
        for text in map(_paths.to_text, given):
            # These would become the working directory or the root before the Env's guards saw them.
            rest = _paths.split_scheme(text)[1]
            if not rest or posixpath.basename(rest.rstrip("/")) in (".", ".."):
                reason = "Refusing to delete an empty path, or one that ends in . or .."
                raise InvalidArgumentError(reason, filename=text)
        names = self.expand_path(given) if given else []
        # What a list or a pattern names may lie inside something else that it names.
        missing_ok = not is_one_path(path) or names != [self._name(path)]
        if recursive and maxdepth is None:
            for name in names:
                self._env.delete_recursively(self._url(name), missing_ok=missing_ok)
            return
        if recursive:
            for fs, url in map(self._resolve, names):
                trees.refuse_root(fs, url)
            links = {name for name in names if not self._is_real_directory(name)}
            below = self.expand_path(given, True, maxdepth)
            names, missing_ok = [name for name in below if links.isdisjoint(ancestors(name))], True

        def is_left(name: str) -> bool:
            try:
                self._env.delete_file(
                    self._url(name), missing_ok=missing_ok or self._ignores_missing
                )
            except IsADirectoryError:
                if not missing_ok:
                    raise
                return True
            return False

        for name in reversed([*itertools.compress(names, self._side_by_side(is_left, names))]):
            self._remove_if_empty(name)
