"""Works out what a statement of the user's will touch, without running any of it.

It follows names, attributes, items, built-in containers, and calls to the user's functions and to
the primitives that the simulator watches. Whatever else a statement does may touch anything, so a
gap here costs runs and never loses a schedule.
"""

import _thread
import ast
import contextlib
import queue
import threading
import time
from types import FrameType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from tfenv import threads
from tfenv.env import Env
from tfenv.testing import _source
from tfenv.testing._sim.core.steps import READS, WRITES
from tfenv.testing._sim.search.footprint import Footprint

# These stand for values that only running the statement would give.
_DATA = object()  # It is a number, a text, or a new container whose contents have been read.
_THREAD = object()
_ANYTHING = object()

_SCALARS = (bool, bytes, float, int, range, str, type(None))
_CONTAINERS = (dict, list, set)
_LOCKS = (_thread.LockType, _thread.RLock, threading.Condition, threading.Semaphore)
_PRIMITIVES = (*_LOCKS, threading.Event, queue.Queue, queue.SimpleQueue)
_QUESTIONS = frozenset({"empty", "full", "is_set", "locked", "qsize"})
_ORDERS = frozenset(
    {"acquire", "clear", "get", "notify", "notify_all", "put", "release", "set", "wait"}
)
_ON_THREADS = frozenset({"is_alive", "join", "start"})
_PURE = (abs, bool, float, int, len, list, max, min, range, sorted, str, sum, tuple)
_PLAIN_OBJECTS = (object, ModuleType, SimpleNamespace)
_MOST_ITEMS_READ = 100


class _Unknown(Exception):
    pass


class _Method(NamedTuple):
    owner: Any
    name: str


def note(statement: ast.AST | None, frame: FrameType, footprint: Footprint) -> None:
    """Add to `footprint` what the statement touches, if it runs on the frame as that is now."""
    try:
        _Reader(frame, footprint).run(statement)
    except _Unknown:
        footprint.is_unknown = True


def _is_one_of(value: object, known: tuple[object, ...]) -> bool:
    return any(value is each for each in known)  # `in` would call the user's `__eq__`.


def _is_scalar(value: object) -> bool:
    return _is_one_of(type(value), _SCALARS)


def _is_users_function(value: Any) -> bool:
    function = value.__func__ if type(value) is MethodType else value
    return type(function) is FunctionType and _source.is_users(function.__code__.co_filename)


class _Reader:
    def __init__(self, frame: FrameType, footprint: Footprint) -> None:
        self._frame = frame
        self._footprint = footprint
        self._items_read = 0

    def run(self, statement: ast.AST | None) -> None:
        match statement:
            case ast.Pass() | ast.Break() | ast.Continue() | ast.Try() | ast.Return(value=None):
                pass
            case ast.Expr(value=value) | ast.Return(value=ast.expr() as value):
                self._value(value)
            case ast.Assign(targets=[target], value=value):
                result = self._value(value)
                if isinstance(target, ast.Tuple):
                    self._read(result)
                self._store(target)
            case ast.AugAssign(target=target, value=value) if _is_scalar(self._value(target)):
                self._read(self._value(value))
                self._store(target)
            case ast.If(test=test) | ast.While(test=test) | ast.Assert(test=test, msg=None):
                self._read(self._value(test))
            case ast.For(target=target, iter=source):
                items = self._value(source)
                (self._read if isinstance(target, ast.Tuple) else self._look_into)(items)
                self._store(target)
            case ast.With(items=items):
                for item in items:
                    self._enter(self._value(item.context_expr))
                    if item.optional_vars and len(items) > 1:
                        raise _Unknown  # A later item may use the new value.
                    if item.optional_vars:
                        self._store(item.optional_vars)
            case _:
                raise _Unknown

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=value):
                return value
            case ast.Name(id=name):
                return self._name(name, READS)
            case ast.Attribute(value=owner, attr=name):
                return self._attribute(self._value(owner), name, READS)
            case ast.Subscript(value=container, slice=key):
                return self._item(self._value(container), self._value(key), READS)
            case ast.Call(func=function, args=positional, keywords=keywords):
                if any(keyword.arg is None for keyword in keywords):
                    raise _Unknown
                arguments = [*positional, *(keyword.value for keyword in keywords)]
                return self._call(self._value(function), [*map(self._value, arguments)])
            case ast.Tuple(elts=items) | ast.List(elts=items):
                return tuple(map(self._value, items)) if items else _DATA
            case ast.Compare(left=left, ops=[ast.Is() | ast.IsNot()], comparators=[right]):
                self._value(left)
                self._value(right)
                return _DATA
            case ast.Lambda(args=ast.arguments(defaults=[], kw_defaults=[])):
                return _ANYTHING
            case ast.BinOp() | ast.UnaryOp() | ast.Compare() | ast.JoinedStr():
                self._operands(node)
                return _DATA
            case ast.BoolOp() | ast.IfExp() | ast.FormattedValue():
                # The result is one of the operands, so it is new only if none can be changed.
                is_new = all(each is _DATA or _is_scalar(each) for each in self._operands(node))
                return _DATA if is_new else _ANYTHING
        raise _Unknown

    def _operands(self, node: ast.expr) -> list[object]:
        children = ast.iter_child_nodes(node)
        values = [self._value(child) for child in children if isinstance(child, ast.expr)]
        self._read(tuple(values))
        return values

    def _store(self, target: ast.expr) -> None:
        match target:
            case ast.Name(id=name):
                self._name(name, WRITES)
            case ast.Attribute(value=owner, attr=name):
                self._attribute(self._value(owner), name, WRITES)
            case ast.Subscript(value=container, slice=key):
                self._item(self._value(container), self._value(key), WRITES)
            case ast.Tuple(elts=targets) if all(isinstance(each, ast.Name) for each in targets):
                for each in targets:
                    self._store(each)
            case _:
                raise _Unknown

    def _name(self, name: str, writes: bool) -> Any:
        frame, code = self._frame, self._frame.f_code
        if name in code.co_cellvars or name in code.co_freevars:
            self._footprint.touch(
                name, writes
            )  # A frame does not show its cells, only their names.
        elif name not in code.co_varnames:
            value = self._item(frame.f_globals, _unmangled(name), writes)
            if not writes and name not in frame.f_globals:
                value = self._item(frame.f_builtins, name, READS)
            return value
        return frame.f_locals.get(name, _ANYTHING)

    def _item(self, container: Any, key: Any, writes: bool) -> Any:
        kind = type(container)
        if (kind is list or kind is tuple) and type(key) is int:
            is_there = -len(container) <= key < len(container)
            key = key % len(container) if is_there else key
        elif kind is dict and _is_scalar(key):
            is_there = key in container
        else:
            raise _Unknown
        self._footprint.touch_part(container, key, writes)
        if writes and not is_there:
            self._footprint.touch(id(container), WRITES)
        return container[key] if is_there else _ANYTHING

    def _attribute(self, owner: Any, name: str, writes: bool) -> Any:
        kind = type(owner)
        if not writes and (
            owner is _THREAD or _is_one_of(kind, (*_CONTAINERS, *_PRIMITIVES, threads.Thread))
        ):
            return _Method(owner, name)
        if not kind.__dictoffset__ or issubclass(kind, type):
            raise _Unknown
        # Writing to a class counts as unknown, so reading from one needs no note.
        classes = [vars(each) for each in kind.__mro__ if not _is_one_of(each, _PLAIN_OBJECTS)]
        if any("__getattribute__" in each or "__setattr__" in each for each in classes):
            raise _Unknown
        inherited = next((each[name] for each in classes if name in each), _ANYTHING)
        if type(inherited) is not FunctionType and hasattr(type(inherited), "__get__"):
            raise _Unknown
        own = self._item(vars(owner), _unmangled(name), writes)
        if writes or name in vars(owner):
            return own
        if inherited is _ANYTHING:
            raise _Unknown
        return MethodType(inherited, owner) if type(inherited) is FunctionType else inherited

    def _call(self, function: Any, arguments: list[object]) -> Any:
        if _is_users_function(function):
            return _ANYTHING  # Its own statements are read as it runs.
        if type(function) is _Method:
            return self._call_method(*function, arguments)
        unbound = function.__func__ if type(function) is MethodType else function
        thread = threading.Thread
        if _is_one_of(unbound, (thread, Env.start_thread)):
            return _THREAD
        simulated = (thread.start, thread.join, thread.is_alive, time.sleep, time.monotonic)
        if not _is_one_of(unbound, (*_PURE, *simulated, time.time)):
            raise _Unknown
        self._read(tuple(arguments))
        # These two return one of the objects that they were given, which others may share.
        return _ANYTHING if _is_one_of(function, (max, min)) else _DATA

    def _call_method(self, owner: Any, name: str, arguments: list[object]) -> Any:
        kind = type(owner)
        if _is_one_of(kind, _CONTAINERS):
            if name != "append":
                self._read((owner, *arguments))
            self._footprint.touch(id(owner), name != "get")
            return _ANYTHING
        if name not in (_QUESTIONS | _ORDERS if _is_one_of(kind, _PRIMITIVES) else _ON_THREADS):
            raise _Unknown
        if name not in _ON_THREADS:
            self._footprint.touch(id(owner), name in _ORDERS)
        return _ANYTHING if name in ("get", "join") else _DATA

    def _enter(self, manager: object) -> None:
        if _is_one_of(type(manager), _LOCKS):
            self._footprint.touch(id(manager), WRITES)
        elif not (
            manager is _THREAD
            or _is_one_of(type(manager), (threads.Thread, contextlib.nullcontext))
        ):
            raise _Unknown

    def _look_into(self, value: Any) -> None:
        """Read which items a container has, but not what is inside them."""
        if _is_one_of(type(value), _CONTAINERS):
            self._footprint.read_all_parts(value)
        elif not (value is _DATA or type(value) is tuple or _is_scalar(value)):
            raise _Unknown

    def _read(self, value: Any) -> None:
        """Read all of a value, as an operator or a built-in function may."""
        self._look_into(value)
        if _is_one_of(type(value), (*_CONTAINERS, tuple)):
            self._items_read += len(value)
            if self._items_read > _MOST_ITEMS_READ:
                raise _Unknown
            for item in (*value, *value.values()) if type(value) is dict else value:
                self._read(item)


def _unmangled(name: str) -> str:
    """Refuse a private name, which the compiler spells in another way than the source."""
    if name.startswith("__"):
        raise _Unknown
    return name
