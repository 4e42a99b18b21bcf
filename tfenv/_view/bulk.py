"""A view's calls on many paths, which run side by side."""

from __future__ import annotations

import contextlib
import functools
import itertools
import posixpath
from collections.abc import Callable, Iterable
from typing import Any

from tfenv._view.base import is_one_path
from tfenv._view.transfers import Transfers
from tfenv.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError, OpError
from tfenv.fs import _paths
from tfenv.fs._objects.names import ancestors
from tfenv.fs._ops import held_trees, trees


class BulkCalls(Transfers):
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
            each if isinstance(each, Iterable) else [each] * len(paths) for each in (starts, ends)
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

    def _remove_if_empty(self, path: str) -> None:
        with contextlib.suppress(NotFoundError, FailedPreconditionError, InvalidArgumentError):
            self.rmdir(path)

    def rm(
        self, path: Any, recursive: bool = False, maxdepth: int | None = None, **options: Any
    ) -> None:
        self._in_turn(lambda: self._remove(path, recursive, maxdepth))

    def _remove(self, path: Any, recursive: bool, maxdepth: int | None) -> None:
        given = [path] if is_one_path(path) else list(path)
        for text in map(_paths.to_text, given):
            # These would become the working directory or the root before the Env's guards saw them.
            rest = _paths.split_scheme(text)[1]
            if not rest or posixpath.basename(rest.rstrip("/")) in (".", ".."):
                reason = "Refusing to delete an empty path, or one that ends in . or .."
                raise InvalidArgumentError(reason, filename=text)
            self._is_pattern(self._name(text), is_for_removal=True)
        names = self.expand_path(given) if given else []
        # What a list or a pattern names may lie inside something else that it names.
        missing_ok = not is_one_path(path) or names != [self._name(path)]
        if recursive and maxdepth is None:
            for name in names:
                self._env.delete_recursively(self._url(name), missing_ok=missing_ok)
            return
        tops = set(names)
        if recursive:
            for fs, url in map(self._resolve, names):
                trees.refuse_root(fs, url)
            links = {name for name in names if not self._is_real_directory(name)}
            below = self.expand_path(given, True, maxdepth)
            names, missing_ok = [name for name in below if links.isdisjoint(ancestors(name))], True

        def in_its_tree(name: str) -> contextlib.AbstractContextManager[None]:
            if not recursive:
                return contextlib.nullcontext()
            # The top may become a link too, so the hold begins above it.
            top = min(tops.intersection(ancestors(name)), key=len, default=name)
            return held_trees.holding(_paths.parent(self._resolve(top)[1]))

        def is_left(name: str) -> bool:
            try:
                with in_its_tree(name):
                    self._env.delete_file(
                        self._url(name), missing_ok=missing_ok or self._ignores_missing
                    )
            except IsADirectoryError:
                if not missing_ok:
                    raise
                return True
            return False

        for name in reversed([*itertools.compress(names, self._side_by_side(is_left, names))]):
            with in_its_tree(name):
                self._remove_if_empty(name)
