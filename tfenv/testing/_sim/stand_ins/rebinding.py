"""Puts stand-ins in place, also for the references that other code has to the originals."""

import gc
from collections.abc import Callable, Mapping
from functools import partial
from types import BuiltinFunctionType, MethodDescriptorType, ModuleType
from typing import Any

from tfenv.testing._attributes import ABSENT, write_attribute
from tfenv.testing._sim.stand_ins import redirection

# A change holds a reader and a writer of one place, its original value, and the stand-in.
_Change = tuple[Callable[[], object], Callable[[Any], None], object, object]


class Rebinding:
    """Applies a table of `{module or class: {name: stand-in}}`, and undoes it.

    An alias is a reference from before to a built-in in the table, as `from time import sleep` or
    `release = lock.release` makes.
    """

    def __init__(self, table: Mapping[object, Mapping[str, object]]) -> None:
        self._table = table
        self._names = {name for stand_ins in table.values() for name in stand_ins}
        self._changes: list[_Change] = []
        self._in_the_table: list[_Change] = []  # These are the changes that are not of aliases.

    def apply(self) -> None:
        for owner, stand_ins in self._table.items():
            for name, stand_in in stand_ins.items():
                read = partial(vars(owner).get, name, ABSENT)
                self._set(read, partial(write_attribute, owner, name), stand_in)
        self._in_the_table = self._changes[:]

    def apply_to_aliases(self, *, but_of: object) -> None:
        """Redirect the originals, until `redirection.undo`, but for the methods of one lock.

        That is a tracer's, which an interrupt inside a stand-in would leave taken.
        """
        # The collector does not list what `gc.freeze` has frozen.
        objects = gc.get_objects() + [original for _, _, original, _ in self._in_the_table]
        found = [each for each in objects if type(each) is BuiltinFunctionType]
        originals = [each for each in found if self._is_substituted(each)]
        originals = [each for each in originals if each.__self__ is not but_of]
        stand_ins = {id(each): getattr(each.__self__, each.__name__) for each in originals}
        for each in originals:
            redirection.redirect(each, stand_ins[id(each)])
        # Cython's code calls a built-in without asking its class, so globals are replaced too.
        functions = {id(each): each for each in originals if type(each.__self__) is ModuleType}
        for names in gc.get_referrers(*functions.values()):
            if type(names) is dict and "__spec__" in names:
                for name, value in list(names.items()):
                    if id(value) in functions:
                        write = partial(names.__setitem__, name)
                        self._set(partial(names.get, name), write, stand_ins[id(value)])

    def has_lost_a_stand_in(self) -> bool:
        """Tell whether a mock from before `apply` has since put a built-in back."""
        return any(
            found is original or isinstance(found, BuiltinFunctionType | MethodDescriptorType)
            for read, _, original, stand_in in self._in_the_table
            if (found := read()) is not stand_in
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
