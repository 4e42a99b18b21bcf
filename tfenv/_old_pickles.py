"""Opens the pickles of releases 1.0 and 1.1, which named private classes and held their insides.

Later pickles name only public classes and hold only settings, so nothing is ever added here. A
class that has gone becomes a `_Part`, which only keeps what was stored. The settings are read from
those parts, and today's objects are built from the settings.
"""

from __future__ import annotations

import functools
import sys
from types import ModuleType
from typing import Any

from tfenv._interrupts import import_whole
from tfenv.errors import InvalidArgumentError

_CLIENTS = "tfenv.fs._fsspec"
# In these modules of `_CLIENTS`, every name is a part.
_MODULES_OF_PARTS = (
    *("client", "requests", "generic", "memory"),
    *("azure.client", "azure.failures", "azure.store"),
    *("gcs", "gcs.calls", "gcs.store"),
    *("http", "http.calls", "http.filesystem"),
    *("s3", "s3_calls", "s3.calls", "s3.replies", "s3.store"),
    *("sftp", "sftp_session", "sftp.filesystem", "sftp.session"),
)
_MOVED = {
    "tfenv._view.registry": {"_restored": f"{__name__}:_view"},
    "tfenv.cache._cache": {
        "ExpiringLRUCache": "tfenv.cache:ExpiringLRUCache",
        "Uncounted": "tfenv.cache._mapping:Uncounted",
        "_length": "tfenv.cache._hooks:length",
    },
    "tfenv.cache._core": {"Uncounted": "tfenv.cache._mapping:Uncounted"},
    "tfenv.cache._store": {"CacheStats": "tfenv.cache:CacheStats"},
    "tfenv.fs._handles": {"ClosedFileError": "tfenv.fs._files.handles:ClosedFileError"},
    "tfenv.fs._objects.files": {"CreatedMeanwhileError": "tfenv.errors:AbortedError"},
    "tfenv.threads._crew": {"PoolShutDownError": "tfenv.threads._workers:PoolShutDownError"},
    f"{_CLIENTS}.s3.upload": {"_StartAgainError": "tfenv.errors:AbortedError"},
}
_FOR_ANY_SCHEME = ("deadline", "check_conflicts")
_KIND_OF_PART = {
    "AzureStore": "az",
    "GcsStore": "gs",
    "GenericStore": "fsspec",
    "HttpFileSystem": "http",
    "MemoryStore": "memory",
    "S3Store": "s3",
    "SftpFileSystem": "sftp",
}


class _Part:
    """An object of a class that has gone, with the `arguments` that it was made from."""

    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any) -> Any:
        part = super().__new__(cls)
        part.arguments = arguments
        return part


def _become_backend(fs: Any, state: dict[str, Any]) -> None:
    vars(fs).update(state)
    backend = _backend(fs)
    fs.__class__, fs.__dict__ = type(backend), vars(backend)


def _look_up(module: str, name: str) -> Any:
    if name in _MOVED.get(module, ()):
        home, new_name = _MOVED[module][name].split(":")
        return getattr(import_whole(home), new_name)
    if module in _MOVED or name.startswith("__"):
        raise AttributeError(name)
    if name.endswith("FileSystem"):  # A wrapper may hold one of these, so it cannot stay a part.
        wrapper = import_whole("tfenv.fs._forwarding").ForwardingFileSystem
        return type(name, (wrapper,), {"__setstate__": _become_backend})
    return type(name, (_Part,), {})


def add_old_names() -> None:
    """Make the modules that have gone importable, as `pickle` needs them to be."""
    for name in (*_MOVED, *(f"{_CLIENTS}.{each}" for each in _MODULES_OF_PARTS)):
        sys.modules[name] = module = ModuleType(name)
        vars(module)["__getattr__"] = functools.partial(_look_up, name)
    vars(sys.modules["tfenv.fs._files.streams"])["_ModeTypeError"] = InvalidArgumentError


def _given_to(per_process: _Part) -> Any:
    """Return the options, or the fsspec filesystem, from which a client was to be made."""
    return per_process.arguments[0].args[0]


def _backend(part: _Part) -> Any:
    kind, state, client = _KIND_OF_PART[type(part).__name__], vars(part), None
    options: dict[str, Any] = {}
    if kind == "memory":
        client = state["_fs"]
    elif kind == "fsspec":
        client = _given_to(state["_connection"])
    elif kind == "sftp":
        options = state["_options"]
    else:
        options = _given_to((state.get("requests") or state["_requests"]).arguments[0])
    if not state.get("checks_conflicts", True):
        options = {**options, "check_conflicts": False}
    # The clock and the deadline were in a `RetryingFileSystem` around it, which stays.
    return import_whole("tfenv.fs._clients").build(
        scheme=state.get("_scheme", kind), kind=kind, options=options, clock=None, client=client
    )


def restore_file_info(info: object, state: dict[str, Any]) -> None:
    vars(info).update({"headers": {}, **state})


def restore_objects(fs: object, state: dict[str, Any]) -> None:
    vars(fs).update(vars(_backend(state["_store"])))


def restore_retrying(fs: Any, state: dict[str, Any]) -> None:
    inner, (clock, deadline_nanos, *_) = state["_inner"], state["_retrier"]
    if type(inner).__name__ == "_RetriedCalls" and inner.settings is None:
        inner = inner._inner
    fs.__init__(inner, clock=clock, deadline=deadline_nanos / 1e9)


def _heeded(storage_options: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Leave out the options that were ignored then, and would be refused or applied now."""
    schemes = import_whole("tfenv.fs._schemes").SCHEMES
    kept = {
        key: {k: v for k, v in options.items() if key in schemes or k in _FOR_ANY_SCHEME}
        for key, options in storage_options.items()
        if "://" not in key
    }
    return {key: options for key, options in kept.items() if options}


def settings_of_env(state: dict[str, Any]) -> dict[str, Any]:
    files, _ = vars(state.pop("_files")), state.pop("_host")
    backends = vars(files["_backends"])
    local = {} if files["local"] is backends["local"] else {"file": files["local"]}
    return {
        "clock": state.pop("_clock"),
        "thread_options": state.pop("_thread_options"),
        "storage_options": _heeded(backends["_options"]),
        # Of Azure's names, "az" served those that had nothing of their own, so it comes last.
        "registered": local | dict(sorted(files["_registered"].items())),
        "attributes": state,
    }


def _view(env: Any, scheme: str, address: dict[str, Any], token: str) -> Any:
    view = env.as_fsspec(scheme)
    view.__setstate__({"address": address, "token": token})
    return view
