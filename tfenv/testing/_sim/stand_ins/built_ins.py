"""The form that a stand-in takes in place of a function that is written in C."""

import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


class BuiltIn(staticmethod):  # type: ignore[type-arg]
    """Acts like the built-in that it stands in for: it pickles, and never binds as a method."""

    address: str

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self

    def __repr__(self) -> str:
        return f"<built-in function {self.__name__}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.address,)


def for_module(module: ModuleType, **functions: Callable[..., Any]) -> dict[str, object]:
    """Return the stand-ins, by name, for those of the functions that this platform has."""
    stand_ins: dict[str, object] = {}
    for name, function in functions.items():
        if hasattr(module, name):
            stand_ins[name] = stand_in = BuiltIn(function)
            vars(stand_in).update(__module__=module.__name__)
            vars(stand_in).update(
                address=f"{module.__name__}:{name}", __name__=name, __qualname__=name
            )
    return stand_ins


def restore_in_new_modules(older_modules: set[str]) -> None:
    """Undo a `from time import sleep` that ran inside the block, once `time` is as it was."""
    for module_name in sys.modules.keys() - older_modules:
        names = getattr(sys.modules.get(module_name), "__dict__", {})
        for name, value in list(names.items()):
            if type(value) is BuiltIn:
                names[name] = pkgutil.resolve_name(value.address)
