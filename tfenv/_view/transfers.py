"""A view's copies and moves, which turn fsspec's arguments into pairs for the engine."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from fsspec.callbacks import DEFAULT_CALLBACK
from fsspec.utils import isfilelike, other_paths

from tfenv._view.base import is_one_path
from tfenv._view.options import attributes
from tfenv._view.single import SingleFiles
from tfenv._view.transactions import Holding
from tfenv.env import Env
from tfenv.errors import FailedPreconditionError, NotFoundError
from tfenv.fs import _paths
from tfenv.fs._files.endings import is_failing_block_of_fsspec
from tfenv.fs._interface import write_options
from tfenv.fs._objects.names import ancestors
from tfenv.fs._ops import trees
from tfenv.fs._transfer.engine import Copy
from tfenv.fs._transfer.failures import Failures
from tfenv.fs._transfer.moves import Move
from tfenv.fs._transfer.plans import Item, Pair
from tfenv.fs._transfer.sources import Source


@functools.cache
def _disk() -> Any:
    """Return the other end of `get` and `put`, which is the real disk whatever the Env's is."""
    return Env().as_fsspec()


def _has_slash(path: Any) -> bool:
    return _paths.to_text(path).endswith("/")


def _pair(
    source: Transfers, src: Any, target: Transfers, dst: Any, *, is_tree: bool = False
) -> Pair:
    fs, url = target._resolve(dst)
    # Below its parent, a name gets its missing directories, and a link there is not followed.
    top, name = (url, "") if is_tree or fs.capabilities.is_store else _paths.split(url)
    return _pair_below(source, src, target, top, name, is_tree=is_tree)


def _pair_below(
    source: Transfers, src: Any, target: Transfers, top: str, name: str, *, is_tree: bool
) -> Pair:
    fs, url = source._resolve(src)
    # On a store, a file may have the directory's name too.
    url = _paths.join(url, "") if is_tree and fs.capabilities.is_store else url
    return Pair(fs, url, *target._resolve(top), name, is_tree)


def _pairs(
    source: Transfers, src: Any, target: Transfers, dst: Any, recursive: bool, maxdepth: int | None
) -> list[Pair]:
    """Work out what goes where, by the rules that fsspec's own `copy` follows."""
    if not is_one_path(src) and not is_one_path(dst):
        return [_pair(source, old, target, new) for old, new in zip(src, dst, strict=True)]
    is_one = is_one_path(src)
    is_pattern = is_one and source._is_pattern(source._name(src))
    takes_trees = is_one and is_one_path(dst) and recursive and maxdepth is None
    names = source.expand_path(src, recursive and not takes_trees, maxdepth)
    directories = set[str]()
    if is_one:
        kinds = source._side_by_side(source._type_of, names)
        directories = {name for name, kind in zip(names, kinds, strict=True) if kind == "directory"}
        if not is_pattern and _has_slash(src) and source._is_directory(src):
            directories.add(source._name(src))
    if takes_trees:
        names = [name for name in names if directories.isdisjoint(ancestors(name))]
    else:
        names = [name for name in names if name not in directories]
    if not names:
        return []
    if not is_one_path(dst):
        return [_pair(source, old, target, new) for old, new in zip(names, dst, strict=True)]
    if is_pattern:
        is_into = len(names) == 1 and names[0] not in directories
    else:
        is_into = is_one and not _has_slash(src) and (_has_slash(dst) or target.isdir(dst))
    pairs, top = [], target._url(dst)
    for name, new in zip(
        names, other_paths(names, "top", is_into, flatten=not is_one), strict=True
    ):
        below, is_tree = new.removeprefix("top").lstrip("/"), name in directories
        if is_tree and is_pattern:
            is_tree = source._is_real_directory(name)
        if below:
            pairs.append(_pair_below(source, name, target, top, below, is_tree=is_tree))
        else:
            pairs.append(_pair(source, name, target, dst, is_tree=is_tree))
    return pairs


def _by_file(callback: Any, pairs: Iterable[Pair]) -> Callable[[Item], None] | None:
    """Have one of fsspec's callbacks count the files."""
    if callback is DEFAULT_CALLBACK:
        return None

    def count(pair: Pair) -> int:
        if not pair.is_tree:
            return 1
        return sum(each.kind != "directory" for each in Source(pair.src_fs, pair.src).entries(id))

    def on_done(item: Item) -> None:
        if item.entry.kind == "directory":
            return
        with callback.branched(item.entry.path, item.destination) as child:
            child.set_size(item.entry.length)
            child.absolute_update(item.entry.length)
        callback.relative_update(1)

    callback.set_size(sum(map(count, pairs)))
    return on_done


def _by_byte(callback: Any) -> Callable[[int, int], None] | None:
    def progress(done: int, total: int) -> None:
        callback.set_size(total)
        callback.absolute_update(done)

    return None if callback is DEFAULT_CALLBACK else progress


class Transfers(SingleFiles):
    def _copy_pairs(self, pairs: list[Pair], **details: Any) -> None:
        # Code that was written for fsspec expects a copied directory to outlast its files.
        tops = [pair for pair in pairs if pair.is_tree and pair.dst_fs.capabilities.is_store]
        pairs = [*(pair._replace(is_tree=False) for pair in tops), *pairs]
        Copy(self._env._transfer_tools(), **details).run(pairs)

    def cp_file(self, path1: Any, path2: Any, **options: Any) -> None:
        self.copy([path1], [path2])

    def copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        **options: Any,
    ) -> None:
        def copy() -> None:
            failures = Failures(ignored=(NotFoundError,) if on_error == "ignore" else ())
            self._copy_pairs(
                _pairs(self, path1, self, path2, recursive, maxdepth), failures=failures
            )

        self._in_turn(copy)

    def get_file(
        self,
        rpath: Any,
        lpath: Any = None,
        callback: Any = DEFAULT_CALLBACK,
        outfile: Any = None,
        **options: Any,
    ) -> None:
        if outfile is not None or isfilelike(lpath):
            super().get_file(rpath, lpath, callback=callback, outfile=outfile)
        else:
            self._copy_pairs([_pair(self, rpath, _disk(), lpath)], progress=_by_byte(callback))

    def get(
        self,
        rpath: Any,
        lpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        pairs = _pairs(self, rpath, _disk(), lpath, recursive, maxdepth)
        self._copy_pairs(pairs, on_done=_by_file(callback, pairs))

    def put_file(
        self, lpath: Any, rpath: Any, callback: Any = DEFAULT_CALLBACK, **options: Any
    ) -> None:
        self._upload([_pair(_disk(), lpath, self, rpath)], options, progress=_by_byte(callback))

    def put(
        self,
        lpath: Any,
        rpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        pairs = _pairs(_disk(), lpath, self, rpath, recursive, maxdepth)
        self._upload(pairs, options, on_done=_by_file(callback, pairs))

    def _upload(self, pairs: list[Pair], options: dict[str, Any], **details: Any) -> None:
        if is_failing_block_of_fsspec():  # `simplecache::` uploads even what was cut short.
            return
        overwrite = options.pop("mode", "overwrite") != "create"
        if self._intrans and pairs:
            holding = Holding(pairs[0].dst_fs, self.transaction.files.append)
            pairs = [pair._replace(dst_fs=holding) for pair in pairs]
        asked = write_options(**attributes(options))
        self._copy_pairs(pairs, overwrite=overwrite, options=asked, **details)

    def mv(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        """Rename each file. fsspec would copy and then delete, and so lose a move into itself."""
        self._in_turn(lambda: self._move(path1, path2, recursive, maxdepth))

    def _move(self, src: Any, dst: Any, recursive: bool, maxdepth: int | None) -> None:
        names = [self._name(each) for each in ([src] if is_one_path(src) else src)]
        has_pattern = [self._is_pattern(name, is_for_removal=True) for name in names]
        if is_one_path(src) and is_one_path(dst) and maxdepth is None and not any(has_pattern):
            if names == [self._name(dst)]:
                return
            recursive |= not (_has_slash(dst) or self.isdir(dst))
        if not (pairs := _pairs(self, src, self, dst, recursive, maxdepth)):
            raise FailedPreconditionError("Moving a directory into another needs recursive=True")
        # A link is moved by itself, and never what it leads to.
        pairs = [p._replace(is_tree=p.is_tree and p.src_fs.read_link(p.src) is None) for p in pairs]
        Move(self._env._transfer_tools(), merges=True).run(pairs)

    def _is_real_directory(self, path: str) -> bool:
        fs, url = self._resolve(path)
        return fs.read_link(url) is None and trees.is_directory(fs, url)
