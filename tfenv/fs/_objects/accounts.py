"""One store over several, for the buckets that have options of their own."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tfenv.errors import OpError
from tfenv.fs._objects.store import NO_ATTRIBUTES, Condition, Expect, Object, Store
from tfenv.fs._ops.copies import ignore_progress
from tfenv.fs._storage_options import key_among

if TYPE_CHECKING:
    from tfenv.fs._interface import Progress
    from tfenv.fs._types import FsInfo


def _by_name(method: str) -> Callable[..., Any]:
    def call(self: Accounts, about: str | Object, *arguments: Any, **keywords: Any) -> Any:
        return getattr(self.store_of(about), method)(about, *arguments, **keywords)

    return call


class Accounts(Store):
    """Passes each request to its bucket's store, or else to the one under "". All are of a kind."""

    is_remote = True

    def __init__(self, stores: Mapping[str, Store]) -> None:
        self._stores = stores
        self._usual = usual = stores[""]
        self.key_rules, self.own_retrier = usual.key_rules, usual.own_retrier
        self.sends_ahead = usual.sends_ahead

    def store_of(self, about: str | Object) -> Store:
        return self._stores[
            key_among(self._stores, about if isinstance(about, str) else about.name)
        ]

    head, start_head = _by_name("head"), _by_name("start_head")
    page, start_page = _by_name("page"), _by_name("start_page")
    read, start_read = _by_name("read"), _by_name("start_read")
    read_all, read_range = _by_name("read_all"), _by_name("read_range")
    read_in_parts = _by_name("read_in_parts")
    open, listing = _by_name("open"), _by_name("listing")
    upload, send_content = _by_name("upload"), _by_name("send_content")
    signed_url, version_text = _by_name("signed_url"), _by_name("version_text")

    def describe(self) -> FsInfo:
        return self._usual.describe()

    def bucket_named(self, text: str) -> str:
        key = key_among(self._stores, text)
        own_spelling = self._stores[key].bucket_named(text)
        return key if "@" in key else own_spelling  # Two accounts may have containers of one name.

    def delete(self, names: list[str], versions: Mapping[str, Object]) -> dict[str, OpError]:
        failures: dict[str, OpError] = {}
        for store, some in itertools.groupby(names, self.store_of):
            failures |= store.delete(list(some), versions)
        return failures

    def copy(self, source: Object, name: str, condition: Condition, progress: Progress) -> None:
        origin, target = self.store_of(source), self.store_of(name)
        if origin is target:
            target.copy(source, name, condition, progress)
            return
        # Neither server knows the other's credentials, nor the keys and classes in `extras`.
        if source.attributes is None and not source.is_directory:
            source = origin.head(source.name)
        attributes = (source.attributes or NO_ATTRIBUTES)._replace(extras={})
        upload = target.upload(name, condition, attributes)
        try:
            Store.send_content(origin, source, upload, progress)
            upload.commit()
        except BaseException:
            upload.abort()
            raise

    def copy_to_move(self, source: Object, name: str, condition: Condition) -> None:
        if (store := self.store_of(source)) is self.store_of(name):
            store.copy_to_move(source, name, condition)
        else:
            self.copy(source, name, condition, ignore_progress)

    def copy_many(self, moves: list[tuple[Object, str]]) -> None:
        stores = {self.store_of(each) for move in moves for each in move}
        if len(stores) == 1:
            stores.pop().copy_many(moves)
            return
        for source, name in moves:
            self.copy_to_move(source, name, Expect.ANYTHING)
