"""Clients in compiled code that the environment does not steer, and no wrapper can stop.

Such a client is replaced for the block wherever a module keeps it: by a twin that reaches the fake,
or else by something that refuses every use. pyarrow's class is replaced too, since it reads the
environment only when it is given a URL.
"""

from __future__ import annotations

import atexit
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, NoReturn

from tfenv.fs._paths import scheme_of
from tfenv.fs._schemes import row_of
from tfenv.testing import _source
from tfenv.testing._seal.guards import Guard, out_of_reach
from tfenv.testing._seal.patches import Patches

_LIBRARIES = ("deltalake", "obstore", "pyarrow._")


class _Current:
    guard: Guard | None = None


class _Refusing:
    def __init__(self, client: object) -> None:
        self._kind = type(client)
        self._what = f"The {type(client).__name__} that a module made before the test"

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pass a library's `isinstance`, so that it goes on to a use, which says what is wrong."""
        return self._kind

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise out_of_reach(self._what)


# Compiled code that is handed one says only what its class is called.
_Refusing.__name__ = _Refusing.__qualname__ = "RealStoreOutOfReachUnderFakeEnv"


def _own_endpoint(options: Mapping[str, Any] | None) -> str:
    named = (v for k, v in (options or {}).items() if "endpoint" in k.lower() or "base_url" in k)
    return str(next(filter(None, named), ""))


def _is_real(guard: Guard, options: Mapping[str, Any] | None) -> bool:
    return not (endpoint := _own_endpoint(options)) or guard.is_real(endpoint)


@functools.cache
def _steered(original: Any) -> type:
    class Alike(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return type.__instancecheck__(original if cls is S3FileSystem else cls, instance)

    class S3FileSystem(original, metaclass=Alike):  # type: ignore[misc]
        def __init__(self, **options: Any) -> None:
            if (guard := _Current.guard) and _is_real(guard, options):
                options |= {"endpoint_override": guard.endpoint.host, "scheme": "http"}
                for name in ("role_arn", "proxy_options", "force_virtual_addressing"):
                    options.pop(name, None)
            super().__init__(**options)

    return S3FileSystem


def _for_pyarrow(guard: Guard, fs: Any) -> object:
    options = fs.__reduce__()[1][0]
    if not _is_real(guard, options):
        return fs
    if type(fs).__name__ != "S3FileSystem":
        return _Refusing(fs)
    kept = {k: v for k, v in options.items() if k.startswith(("allow_", "background_", "default_"))}
    return _steered(fs.__class__)(**kept)


def _for_obstore(guard: Guard, store: Any) -> object:
    if not _is_real(guard, store.config):
        return store
    if type(store).__name__ != "S3Store":
        return _Refusing(store)
    return type(store)(store.config["bucket"], prefix=store.prefix)


def _for_deltalake(guard: Guard, table: Any) -> object:
    # It holds what it read from the real table, so it can have no twin.
    is_in_a_bucket = (row := row_of(scheme_of(table.table_uri))) and row.key_rules
    return _Refusing(table) if is_in_a_bucket and _is_real(guard, table._storage_options) else table


_Replace = Callable[[Guard, Any], object]
_CLASSES: list[tuple[str, str, _Replace]] = [
    ("pyarrow._s3fs", "S3FileSystem", _for_pyarrow),
    ("pyarrow._gcsfs", "GcsFileSystem", _for_pyarrow),
    ("pyarrow._azurefs", "AzureFileSystem", _for_pyarrow),
    ("obstore.store", "S3Store", _for_obstore),
    ("obstore.store", "GCSStore", _for_obstore),
    ("obstore.store", "AzureStore", _for_obstore),
    ("deltalake.table", "DeltaTable", _for_deltalake),
]

# Each of these has the object under its id, which keeps that id from being used again.
_seen_modules: dict[int, object] = {}
_holders: dict[int, object] = {}
_twins: dict[tuple[int, str], tuple[object, object]] = {}
for _kept in (_seen_modules, _holders, _twins):
    atexit.register(_kept.clear)  # Otherwise finalizers would run after their modules were emptied.


def install(patches: Patches, guard: Guard) -> None:
    patches.replace(_Current, "guard", guard)
    patches.when_imported("pyarrow.fs", functools.partial(_steer_pyarrow, patches))
    loaded = ((getattr(sys.modules.get(m), name, None), how) for m, name, how in _CLASSES)
    if not (ways := {id(kind): how for kind, how in loaded if isinstance(kind, type)}):
        return
    pyarrows = getattr(sys.modules.get("pyarrow._s3fs"), "S3FileSystem", _Current)

    def has_any(holder: object) -> bool:
        values = [*vars(holder).values()]
        return id(pyarrows) in map(id, values) or not ways.keys().isdisjoint(
            map(id, map(type, values))
        )

    _note_new_holders(has_any)
    for holder in filter(has_any, [*_holders.values()]):
        for name, value in [*vars(holder).items()]:
            if value is pyarrows:
                patches.replace(holder, name, _steered(pyarrows))
            elif how := ways.get(id(type(value))):
                key = id(value), guard.endpoint.url
                _twins[key] = _twins.get(key) or (value, how(guard, value))
                patches.replace(holder, name, _twins[key][1])


def _steer_pyarrow(patches: Patches, module: ModuleType) -> None:
    original = getattr(sys.modules.get("pyarrow._s3fs"), "S3FileSystem", None)
    if original and vars(module).get("S3FileSystem") is original:
        patches.replace(module, "S3FileSystem", _steered(original))


def _note_new_holders(has_any: Callable[[object], bool]) -> None:
    """An installed module is looked at once, and the user's own before each block."""
    modules = sys.modules.copy()
    if _seen_modules.keys() >= set(map(id, modules.values())):
        return
    for name, module in modules.items():
        if id(module) not in _seen_modules:
            _seen_modules[id(module)] = module
            if type(module) is not ModuleType or name.startswith(_LIBRARIES):
                continue
            if _source.is_users(vars(module).get("__file__") or "<frozen "):
                _holders.update({id(each): each for each in _users_holders(module)})
            elif has_any(module):
                _holders[id(module)] = module


def _users_holders(module: ModuleType) -> Iterator[object]:
    """Yield a module, and those of its classes and objects that the user's code defines."""
    yield module
    for value in [*vars(module).values()]:
        kind = value if issubclass(type(value), type) else type(value)
        home = getattr(sys.modules.get(str(kind.__module__)), "__dict__", {}).get("__file__")
        if home and _source.is_users(home) and (kind is value or kind.__dictoffset__):
            yield value
