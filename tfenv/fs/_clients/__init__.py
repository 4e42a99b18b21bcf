"""The fsspec adapter: builds the backend for a scheme or a ready-made filesystem.

fsspec supplies clients, credentials and options. Its convenience calls (`rm`, `mv`, `exists`,
buffered writers) expand globs, hide errors or publish half a file, so none is used.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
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
from tfenv.fs._objects.accounts import Accounts
from tfenv.fs._objects.store import Store
from tfenv.fs._retrier import DEFAULT_DEADLINE_SECONDS, Retrier, new_retrier
from tfenv.fs._retrying import with_retried_calls
from tfenv.fs._schemes import SCHEMES, family_of
from tfenv.fs._storage_options import OWN_OPTIONS, Options, StorageOptions, buckets_of, by_bucket


def open_scheme(scheme: str, given: StorageOptions, clock: Clock) -> FileSystem:
    """Build one of the built-in backends. Nothing connects until it is used."""
    return _builder(scheme, given, clock)(kind=scheme, options=given.get(scheme, {}), client=None)


def _builder(scheme: str, given: StorageOptions, clock: Clock) -> Callable[..., BuiltIn]:
    return functools.partial(build, scheme=scheme, clock=clock, buckets=buckets_of(given, scheme))


def adapt(scheme: str, fs: Any, given: StorageOptions, clock: Clock) -> FileSystem:
    """Serve `scheme` from an fsspec filesystem."""
    if not isinstance(fs, fsspec.AbstractFileSystem):
        raise InvalidArgumentError(
            f"Expected a tfenv.fs.FileSystem or an fsspec filesystem, not {type(fs).__name__}"
        )
    # An Env's own view may come back here, and would then call itself for ever.
    if hasattr(type(fs), "_backend_for") and (shown := fs._backend_for(scheme)):
        return cast(FileSystem, shown)
    kind = family_of(fs.protocol if isinstance(fs.protocol, str) else fs.protocol[0])
    row, options, make = SCHEMES.get(kind), given.get(scheme, {}), _builder(scheme, given, clock)
    # A subclass may have changed anything, so only a client's own class gets the built-in backend.
    if row is None or type(fs).__module__.partition(".")[0] not in ("fsspec", row.package):
        return make(kind="fsspec", options=options, client=fs)
    if row is SCHEMES["memory"]:
        return make(kind=kind, options=options, client=fs)
    client_options = {
        **fs.storage_options,
        **{k: options[k] for k in OWN_OPTIONS & options.keys()},
    }
    if row is SCHEMES["sftp"]:
        # Before fsspec had this option, it accepted any key.
        policy = getattr(fs, "host_key_policy", "auto_add")
        client_options.update(host=fs.host, host_key_policy=policy, ssh_config=None)
    elif fs.storage_args:
        raise InvalidArgumentError(f"Give {type(fs).__name__} its options by keyword")
    return make(kind=kind, options=client_options, client=None)


def build(
    *,
    scheme: str,
    kind: str,
    options: Options,
    clock: Clock | None,
    client: Any,
    buckets: StorageOptions | None = None,
) -> BuiltIn:
    """Build a backend from its `Settings`."""
    if buckets and not (kind in SCHEMES and SCHEMES[kind].key_rules):
        raise InvalidArgumentError(
            f"storage_options has options for single buckets of {scheme}://, which cannot be"
            f" applied to a {type(client).__name__}"
        )
    retrier = new_retrier(clock, options.get("deadline", DEFAULT_DEADLINE_SECONDS))
    in_effect = by_bucket(kind, options, buckets or {})
    if kind == "memory":
        # The class is named, since fsspec's registry may lead back to this very Env.
        backend: Any = MemoryStore(MemoryFileSystem() if client is None else client, scheme)
    elif kind == "fsspec":
        backend = GenericStore(client, scheme, retrier)
    elif buckets:
        backend = _accounts(kind, scheme, in_effect, retrier)
    else:
        backend = _backend(kind, scheme, options, retrier)
    if isinstance(backend, Store):
        backend = object_file_system(backend, in_effect)
    fs = backend if isinstance(backend, BuiltIn) else with_retried_calls(backend, retrier)
    fs.settings = dict(scheme=scheme, kind=kind, options=dict(options), clock=clock, client=client)  # noqa: C408
    fs.settings |= {"buckets": buckets} if buckets else {}
    return fs


def _backend(kind: str, scheme: str, options: Options, retrier: Retrier) -> Any:
    module, name = SCHEMES[kind].backend.split(":")
    for_client = {key: value for key, value in options.items() if key not in OWN_OPTIONS}
    return getattr(import_whole(f"{__name__}.{module}"), name)(for_client, scheme, retrier)


def _accounts(kind: str, scheme: str, in_effect: StorageOptions, retrier: Retrier) -> Store:
    """Give each bucket a store. Those with equal options share one, so the server can copy."""
    stores: dict[str, Store] = {}
    needs: StorageOptions = {
        key: {**options, "check_conflicts": None} for key, options in in_effect.items()
    }
    for key, options in needs.items():
        own = new_retrier(retrier.clock, options.get("deadline", DEFAULT_DEADLINE_SECONDS))
        own = own._replace(part_of=retrier) if key else retrier
        twins = [stores[each] for each in stores if needs[each] == options]
        stores[key] = twins[0] if twins else _backend(kind, scheme, options, own)
    return Accounts(stores)
