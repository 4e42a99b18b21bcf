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
from tfenv.fs._built_in import BuiltIn
from tfenv.fs._clients.generic import GenericStore
from tfenv.fs._clients.memory import MemoryStore
from tfenv.fs._interface import FileSystem
from tfenv.fs._objects import object_file_system
from tfenv.fs._objects.store import Store
from tfenv.fs._retrier import DEFAULT_DEADLINE_SECONDS, new_retrier
from tfenv.fs._retrying import with_retried_calls
from tfenv.fs._schemes import SCHEMES, family_of

_OWN_OPTIONS = {"deadline", "check_conflicts"}


def open_scheme(scheme: str, options: Mapping[str, Any], clock: Clock) -> FileSystem:
    """Build one of the built-in backends. Nothing connects until it is used."""
    return build(scheme=scheme, kind=scheme, options=options, clock=clock, client=None)


def adapt(scheme: str, fs: Any, options: Mapping[str, Any], clock: Clock) -> FileSystem:
    """Serve `scheme` from an fsspec filesystem."""
    if not isinstance(fs, fsspec.AbstractFileSystem):
        raise InvalidArgumentError(
            f"Expected a tfenv.fs.FileSystem or an fsspec filesystem, not {type(fs).__name__}"
        )
    # An Env's own view may come back here, and would then call itself for ever.
    if hasattr(type(fs), "_backend_for") and (shown := fs._backend_for(scheme)):
        return cast(FileSystem, shown)
    kind = family_of(fs.protocol if isinstance(fs.protocol, str) else fs.protocol[0])
    row = SCHEMES.get(kind)
    # A subclass may have changed anything, so only a client's own class gets the built-in backend.
    if row is None or type(fs).__module__.partition(".")[0] not in ("fsspec", row.package):
        return build(scheme=scheme, kind="fsspec", options=options, clock=clock, client=fs)
    if row is SCHEMES["memory"]:
        return build(scheme=scheme, kind=kind, options=options, clock=clock, client=fs)
    client_options = {
        **fs.storage_options,
        **{k: options[k] for k in _OWN_OPTIONS & options.keys()},
    }
    if row is SCHEMES["sftp"]:
        # Before fsspec had this option, it accepted any key.
        policy = getattr(fs, "host_key_policy", "auto_add")
        client_options.update(host=fs.host, host_key_policy=policy, ssh_config=None)
    elif fs.storage_args:
        raise InvalidArgumentError(f"Give {type(fs).__name__} its options by keyword")
    return build(scheme=scheme, kind=kind, options=client_options, clock=clock, client=None)


def build(
    *, scheme: str, kind: str, options: Mapping[str, Any], clock: Clock | None, client: Any
) -> BuiltIn:
    """Build a backend from its `Settings`."""
    retrier = new_retrier(clock, options.get("deadline", DEFAULT_DEADLINE_SECONDS))
    if kind == "memory":
        # The class is named, since fsspec's registry may lead back to this very Env.
        backend: Any = MemoryStore(MemoryFileSystem() if client is None else client, scheme)
    elif kind == "fsspec":
        backend = GenericStore(client, scheme, retrier)
    else:
        module, name = SCHEMES[kind].backend.split(":")
        for_client = {key: value for key, value in options.items() if key not in _OWN_OPTIONS}
        backend = getattr(import_whole(f"{__name__}.{module}"), name)(for_client, scheme, retrier)
    if isinstance(backend, Store):
        backend = object_file_system(backend, options)
    fs = backend if isinstance(backend, BuiltIn) else with_retried_calls(backend, retrier)
    fs.settings = dict(scheme=scheme, kind=kind, options=dict(options), clock=clock, client=client)  # noqa: C408
    return fs
