"""Changing an attribute of a module or of a class, even a built-in one."""

import ctypes
import gc

ABSENT = object()
_IMMUTABLE_TYPE = 1 << 8  # CPython calls this flag Py_TPFLAGS_IMMUTABLETYPE.


def write_attribute(owner: object, name: str, value: object) -> None:
    """The value `ABSENT` deletes it."""
    if not isinstance(owner, type):
        delattr(owner, name) if value is ABSENT else setattr(owner, name, value)
    elif value is ABSENT:
        type.__delattr__(owner, name)
    elif not owner.__flags__ & _IMMUTABLE_TYPE:
        type.__setattr__(owner, name, value)
    else:
        # A built-in type refuses setattr, so its hidden dict is changed and its caches dropped.
        (attributes,) = gc.get_referents(vars(owner))
        attributes[name] = value
        ctypes.pythonapi["PyType_Modified"](ctypes.py_object(owner))
