"""Redirects a built-in function itself, so that every reference to it leads to its stand-in.

No search could replace a reference in a local variable, a tuple or an object that is written in C.
So the function is given another class for a while, which differs only in what a call does.
"""

import ctypes
import functools
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

from tfenv.testing._sim.core import internals
from tfenv.testing._sim.stand_ins.built_ins import BuiltIn

__tracebackhide__ = True

_CAN_BE_A_BASE = 1 << 10  # CPython calls this flag Py_TPFLAGS_BASETYPE.
# The key is the id of a function, which is kept so that it is never freed under the other class.
_redirected: dict[int, tuple[object, Callable[..., Any]]] = {}


def redirect(function: object, stand_in: Callable[..., Any]) -> None:
    if type(function) is BuiltinFunctionType:
        _redirected[id(function)] = function, stand_in
        # The collector expects each instance to own a reference to its class.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_other_class()))
        internals.class_word(function).value = id(_other_class())


def undo() -> None:
    for key, (function, _) in list(_redirected.items()):
        internals.class_word(function).value = id(BuiltinFunctionType)
        del _redirected[key]
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(_other_class()))


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if found := _redirected.get(id(function)):
        return found[1](*args, **kwargs)
    return function(*args, **kwargs)  # Another thread has just given it its own class back.


def _reduce(function: Any) -> Any:
    """Pickle would refuse the function while a stand-in has its name."""
    stand_in = _redirected[id(function)][1]
    has_its_name = isinstance(stand_in, BuiltIn)
    return stand_in.__reduce__() if has_its_name else BuiltinFunctionType.__reduce__(function)


@functools.cache
def _other_class() -> type:
    kept = {name: vars(BuiltinFunctionType)[name] for name in ("__doc__", "__module__")}
    members = kept | {"__slots__": (), "__call__": _call, "__reduce__": _reduce}
    flags = internals.flags_word(BuiltinFunctionType)
    flags.value |= _CAN_BE_A_BASE
    try:
        return type("builtin_function_or_method", (BuiltinFunctionType,), members)
    finally:
        flags.value &= ~_CAN_BE_A_BASE
