"""The fsspec adapter: builds the backend for a scheme or a ready-made filesystem.

fsspec supplies clients, credentials and options. Its convenience calls (`rm`, `mv`, `exists`,
buffered writers) expand globs, hide errors or publish half a file, so none is used.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

import fsspec
from fsspec.implementations.memory import MemoryFileSystem

from tfenv._interrupts import import_whole
from tfenv.clock import Clock
from tfenv.errors import InvalidArgumentError
from tfenv.fs._clients.generic import GenericStore
from tfenv.fs._clients.memory import MemoryStore
from tfenv.fs._interface import FileSystem
from tfenv.fs._objects import object_file_system
from tfenv.fs._objects.store import Store
from tfenv.fs._retrier import DEFAULT_DEADLINE_SECONDS
from tfenv.fs._retrying import retried_backend
from tfenv.fs._schemes import SCHEMES, Scheme, row_of

_OWN_OPTIONS = {"deadline", "check_conflicts"}


def open_scheme(scheme: str, options: Mapping[str, Any], clock: Clock) -> FileSystem:
    """Build one of the built-in backends. Nothing connects until it is used."""
    if scheme == "memory":
        # The class is named, since fsspec's registry may lead back to this very Env.
        return object_file_system(MemoryStore(MemoryFileSystem(), scheme), options)
    return _network_backend(SCHEMES[scheme], scheme, options, clock)


def adapt(scheme: str, fs: Any, options: Mapping[str, Any], clock: Clock) -> FileSystem:
    """Serve `scheme` from an fsspec filesystem."""
    if not isinstance(fs, fsspec.AbstractFileSystem):
        raise InvalidArgumentError(
            f"Expected a tfenv.fs.FileSystem or an fsspec filesystem, not {type(fs).__name__}"
        )
    # An Env's own view may come back here, and would then call itself for ever.
    if hasattr(type(fs), "_backend_for") and (shown := fs._backend_for(scheme)):
        return cast(FileSystem, shown)
    row = row_of(fs.protocol if isinstance(fs.protocol, str) else fs.protocol[0])
    # A subclass may have changed anything, so only a client's own class gets the built-in backend.
    if row is None or type(fs).__module__.partition(".")[0] not in ("fsspec", row.package):
        generic = object_file_system(GenericStore(fs, scheme), options)
        deadline = options.get("deadline", DEFAULT_DEADLINE_SECONDS)
        return retried_backend(generic, clock, deadline, retries_requests=True)
    if row is SCHEMES["memory"]:
        return object_file_system(MemoryStore(fs, scheme), options)
    client_options = {
        **fs.storage_options,
        **{k: options[k] for k in _OWN_OPTIONS & options.keys()},
    }
    if row is SCHEMES["sftp"]:
        # Before fsspec had this option, it accepted any key.
        policy = getattr(fs, "host_key_policy", "auto_add")
        client_options.update(host=fs.host, host_key_policy=policy)
    elif fs.storage_args:
        raise InvalidArgumentError(f"Give {type(fs).__name__} its options by keyword")
    return _network_backend(row, scheme, client_options, clock)


def _for_client(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key not in _OWN_OPTIONS}


def _network_backend(
    row: Scheme, scheme: str, options: Mapping[str, Any], clock: Clock
) -> FileSystem:
    module, name = row.backend.split(":")
    backend = getattr(import_whole(f"{__name__}.{module}"), name)(_for_client(options), scheme)
    fs = object_file_system(backend, options) if isinstance(backend, Store) else backend
    deadline = options.get("deadline", DEFAULT_DEADLINE_SECONDS)
    return retried_backend(fs, clock, deadline, retries_requests=row.retries_requests)
