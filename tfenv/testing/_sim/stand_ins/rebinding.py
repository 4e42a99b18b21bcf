"""Puts stand-ins in place, also under the names that other code has given the originals."""

import gc
import threading
from collections.abc import Callable, Mapping
from functools import partial
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodDescriptorType,
)
from typing import Any

from tfenv.testing._attributes import ABSENT, write_attribute

# A change holds a reader and a writer of one place, its original value, and the stand-in.
_Change = tuple[Callable[[], object], Callable[[Any], None], object, object]


class Rebinding:
    """Applies a table of `{module or class: {name: stand-in}}`, and undoes it.

    An alias is a reference from before to a built-in in the table, as `from time import sleep` or
    `release = lock.release` makes. Aliases are found in dicts (but not in `ignored`), lists,
    attributes, closures, partials and default arguments.
    """

    def __init__(self, table: Mapping[object, Mapping[str, object]], ignored: object) -> None:
        self._table = table
        self._ignored = ignored
        self._names = {name for stand_ins in table.values() for name in stand_ins}
        self._changes: list[_Change] = []
        self._in_the_table: list[_Change] = []  # These are the changes that are not of aliases.
        self._stand_ins: dict[int, object] = {}  # The key is the id of an original.

    def apply(self, *, to_aliases: bool = True) -> None:
        for owner, stand_ins in self._table.items():
            for name, stand_in in stand_ins.items():
                self._set_attribute(owner, name, stand_in)
        self._in_the_table = self._changes[:]
        if to_aliases:
            self._rebind_aliases()

    def has_lost_a_stand_in(self) -> bool:
        """Tell whether a mock from before `apply` has since put a built-in back."""
        return any(
            read() is original or type(read()) in (BuiltinFunctionType, MethodDescriptorType)
            for read, _, original, _ in self._in_the_table
        )

    def undo(self) -> None:
        """Put the originals back, except where something else has since replaced a stand-in."""
        while self._changes:
            read, write, original, stand_in = self._changes.pop()
            if read() is stand_in:
                write(original)
        self._in_the_table.clear()

    def _set(self, read: Callable[[], object], write: Callable[[Any], None], new: object) -> None:
        self._changes.append((read, write, read(), new))
        write(new)

    def _set_attribute(self, owner: object, name: str, new: object) -> None:
        self._set(
            partial(vars(owner).get, name, ABSENT), partial(write_attribute, owner, name), new
        )

    def _rebind_aliases(self) -> None:
        built_in, condition_type = BuiltinFunctionType, threading.Condition
        found = [o for o in gc.get_objects() if type(o) is built_in or type(o) is condition_type]
        originals = {id(f): f for f in found if type(f) is built_in and self._is_substituted(f)}
        self._stand_ins = {key: getattr(f.__self__, f.__name__) for key, f in originals.items()}

        # Each Condition keeps bound methods of its lock. They are rebound first, to shorten the
        # search of the heap below, whose cost grows with the number of things sought.
        sought = dict(originals)
        for condition in found:
            if type(condition) is condition_type:
                for value in tuple(vars(condition).values()):
                    sought.pop(id(value), None)
                self._rebind_items(vars(condition))

        own = {id(each) for each in (found, sought, originals, self._ignored, *self._changes)}
        holders = [each for each in gc.get_referrers(*sought.values()) if id(each) not in own]
        # A tuple may be a function's defaults, and a dict may be a class's.
        parts = [h for h in holders if type(h) is tuple or (type(h) is dict and "__module__" in h)]
        for whole in gc.get_referrers(*parts):
            if type(whole) is FunctionType:
                self._rebind_defaults(whole)
            elif issubclass(type(whole), type):
                self._rebind_class(whole)
        for holder in holders:
            self._rebind_in(holder)

    def _is_substituted(self, function: BuiltinFunctionType) -> bool:
        if function.__name__ not in self._names:
            return False
        owner: object = function.__self__
        homes = owner.__mro__ if type(owner) is type else (owner, type(owner))
        return any(
            home is known and function.__name__ in stand_ins
            for known, stand_ins in self._table.items()
            for home in homes
        )

    def _rebind_in(self, holder: Any) -> None:
        if issubclass(type(holder), dict):
            self._rebind_items(holder)
        if type(holder) is list:
            for index in range(len(holder)):
                self._rebind(partial(_read_item, holder, index), partial(holder.__setitem__, index))
        elif type(holder) is partial:
            self._rebind(partial(getattr, holder, "func"), partial(_write_function, holder))
        elif type(holder) is CellType:
            self._rebind_member(holder, vars(CellType)["cell_contents"])
        elif type(holder) is staticmethod:
            self._rebind(
                partial(getattr, holder, "__func__"), partial(staticmethod.__init__, holder)
            )
        else:
            self._rebind_attributes(holder)

    def _rebind(self, read: Callable[[], object], write: Callable[[Any], None]) -> None:
        if (stand_in := self._stand_ins.get(id(read()))) is not None:
            self._set(read, write, stand_in)

    def _rebind_items(self, items: dict[Any, Any]) -> None:
        for key, value in tuple(dict.items(items)):
            if id(value) in self._stand_ins:
                self._rebind(partial(dict.get, items, key), partial(dict.__setitem__, items, key))

    def _rebind_member(self, holder: object, member: Any) -> None:
        self._rebind(partial(_read_member, holder, member), partial(member.__set__, holder))

    def _rebind_attributes(self, instance: object) -> None:
        # The lookups bypass __getattr__ and __setattr__, so that none of the user's code runs.
        if type(instance).__dictoffset__:
            self._rebind_items(object.__getattribute__(instance, "__dict__"))
        for kind in type(instance).__mro__:
            if "__slots__" in vars(kind):
                for member in vars(kind).values():
                    if type(member) is MemberDescriptorType:
                        self._rebind_member(instance, member)

    def _rebind_class(self, kind: type) -> None:
        for name, value in tuple(vars(kind).items()):
            if id(value) in self._stand_ins:
                self._set_attribute(kind, name, self._stand_ins[id(value)])

    def _rebind_defaults(self, function: FunctionType) -> None:
        defaults = function.__defaults__ or ()
        self._set(
            partial(getattr, function, "__defaults__"),
            partial(setattr, function, "__defaults__"),
            tuple(self._stand_ins.get(id(value), value) for value in defaults),
        )


def _read_item(items: list[object], index: int) -> object:
    return items[index] if index < len(items) else ABSENT


def _write_function(holder: Any, function: object) -> None:
    holder.__setstate__((function, holder.args, holder.keywords, vars(holder)))


def _read_member(holder: object, member: Any) -> object:
    try:
        return member.__get__(holder)
    except (AttributeError, ValueError):  # The slot or cell is empty.
        return ABSENT
