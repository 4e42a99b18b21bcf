"""Wrapping other libraries' methods for a while, without importing those that nobody uses."""

from __future__ import annotations

import atexit
import functools
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Self

from tfenv.testing._attributes import ABSENT, write_attribute

# This is called with the original function, and then the arguments of a call.
Wrapper = Callable[..., Any]


class _Homes:
    """The globals that hold some functions. Each module is looked at once."""

    def __init__(self, functions: frozenset[object]) -> None:
        self._ids = set(map(id, functions))
        self._seen: dict[int, object] = {}  # To keep a module keeps its id from being used again.
        self._newest: object = None
        self._found: list[tuple[ModuleType, str]] = []

    def now(self) -> list[tuple[ModuleType, str]]:
        modules = [*sys.modules.values()]  # Another thread may be importing.
        # An import puts its module last.
        if (newest := (len(modules), modules[-1])) != self._newest:
            self._newest = newest
            for module in modules:
                if id(module) not in self._seen and type(module) is ModuleType:
                    self._seen[id(module)], names = module, vars(module).copy()
                    if not self._ids.isdisjoint(map(id, names.values())):
                        self._found += [(module, k) for k, v in names.items() if id(v) in self._ids]
        return self._found


_homes_of = functools.cache(_Homes)
atexit.register(_homes_of.cache_clear)  # Modules that are kept would be finalized out of order.


class Patches:
    """A `with` block, during which it is also the first finder of modules."""

    def __init__(self) -> None:
        self._awaited: dict[str, list[Callable[[ModuleType], None]]] = {}
        self._made: list[tuple[object, str, object, object]] = []
        self._is_open = True

    def replace(self, owner: object, name: str, value: object) -> None:
        self._made.append((owner, name, vars(owner).get(name, ABSENT), value))
        write_attribute(owner, name, value)

    def replace_everywhere(self, functions: Mapping[Any, object]) -> None:
        """Replace functions in each module that has imported them by name."""
        by_id = {id(old): new for old, new in functions.items()}
        for module, name in _homes_of(frozenset(functions)).now():
            if new := by_id.get(id(vars(module).get(name))):
                self.replace(module, name, new)

    def when_imported(self, module: str, patch: Callable[[ModuleType], None]) -> None:
        if module in sys.modules:
            patch(sys.modules[module])
        else:
            self._awaited.setdefault(module, []).append(patch)

    def wrap(self, module: str, method: str, wrapper: Wrapper) -> None:
        """Wrap `Class.method` now, or as soon as its module is imported."""
        self.when_imported(module, lambda loaded: self._wrap(loaded, method, wrapper))

    def _wrap(self, module: ModuleType, method: str, wrapper: Wrapper) -> None:
        class_name, name = method.split(".")
        if not (
            isinstance(owner := getattr(module, class_name, None), type) and hasattr(owner, name)
        ):
            return  # This is another version of the library, or a test's mock of it.
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            # A mock that outlasts the block may keep this function, or put it back.
            return (
                wrapper(original, *args, **kwargs) if self._is_open else original(*args, **kwargs)
            )

        self.replace(owner, name, wrapped)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self._awaited:
            return None
        later = [
            f for f in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(f, "find_spec")
        ]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in later)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self._loaded)  # type: ignore[assignment]
        return spec

    def _loaded(self, module: ModuleType) -> None:
        for patch in self._awaited.pop(module.__name__, ()):
            patch(module)

    def __enter__(self) -> Self:
        sys.meta_path.insert(0, self)
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_open = False
        self._awaited.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        for owner, name, own, ours in reversed(self._made):
            if vars(owner).get(name) is ours:
                write_attribute(owner, name, own)


class _Loader:
    """Tells of a module once it has run, and leaves it with its own loader."""

    def __init__(self, loader: Any, then: Callable[[ModuleType], None]) -> None:
        self._loader, self._then = loader, then

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._then(module)
