"""What libraries keep for the whole process, which must cross neither into a block nor out."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from tfenv.testing._seal.patches import Patches

# s3fs's instances wait here between blocks, since a new one takes a tenth of a second.
_set_aside: dict[str, Any] = {}
_fork_servers: dict[str, dict[str, object]] = {}  # The key is the endpoint that one leads to.
_seen = weakref.WeakValueDictionary[int, Any]()


def _loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def _s3fs_instances() -> dict[str, Any]:
    return getattr(_loaded("s3fs.core", "S3FileSystem"), "_cache", {})


def _cloudpathlib_classes() -> list[Any]:
    return base.__subclasses__() if (base := _loaded("cloudpathlib.client", "Client")) else []


def _boto3_session() -> Any:
    return getattr(_loaded("boto3", "DEFAULT_SESSION"), "_session", None)


def _replace_a_dead_loop() -> None:
    """fsspec starts its thread once. If that was inside a simulation, it has ended with it."""
    threads = _loaded("fsspec.asyn", "iothread")
    if threads and threads[0] and not threads[0].is_alive():
        loops = _loaded("fsspec.asyn", "loop")
        for token, fs in [*_s3fs_instances().items()]:
            if fs._loop is loops[0]:
                del _s3fs_instances()[token]
        threads[0] = loops[0] = None


def forget_contents() -> None:
    """Drop the listings and the files that clients remember of the store that they last saw."""
    _replace_a_dead_loop()
    _seen.update({id(fs): fs for fs in [*_s3fs_instances().values()]})
    for fs in [*_seen.values()]:
        fs.invalidate_cache()
    for kind in _cloudpathlib_classes():
        if getattr(kind._default_client, "_cache_tmp_dir", None):  # A named folder is the user's.
            kind._default_client.clear_cache()


def _swap_fork_server(other: dict[str, object]) -> dict[str, object]:
    """`multiprocessing` gives each worker the environment that its one fork server began with."""
    state = getattr(_loaded("multiprocessing.forkserver", "_forkserver"), "__dict__", {})
    old = {name: value for name, value in state.items() if name.startswith("_forkserver_")}
    state.update({name: other.get(name) for name in old})
    return old


def _part_the_clients_of_polars(patches: Patches, url: str) -> None:
    """polars keeps a client for each bucket and source of keys, so that source must look new."""
    module = "polars.io.cloud.credential_provider._builder"
    patches.wrap(module, "CredentialProviderBuilder._auto_init_config_json", lambda *_: None)
    patches.wrap(
        module,
        "CredentialProviderBuilder.stable_cache_key",
        lambda original, builder: original(builder) + url.encode(),
    )


@contextlib.contextmanager
def kept_apart(patches: Patches, url: str) -> Iterator[None]:
    """Let no client or key that a library caches in the block be handed out after it."""
    _part_the_clients_of_polars(patches, url)
    outer = dict(_s3fs_instances())
    _s3fs_instances().update(_set_aside | outer)
    clients = {kind: kind._default_client for kind in _cloudpathlib_classes()}
    if session := _boto3_session():
        keys, session._credentials = session._credentials, None
    fork_server = _swap_fork_server(_fork_servers.get(url, {}))
    try:
        yield
    finally:
        _fork_servers[url] = _swap_fork_server(fork_server)
        forget_contents()
        _set_aside.clear()
        for token, fs in [*_s3fs_instances().items()]:
            if token not in outer:
                _set_aside[token] = _s3fs_instances().pop(token)
            elif fs._s3 and fs._s3.meta.endpoint_url == url:  # It first connected in the block.
                fs._s3, fs.session = None, fs.storage_options.get("session")
        for kind in _cloudpathlib_classes():
            kind._default_client = clients.get(kind)
        if latest := _boto3_session():
            latest._credentials = None
        if session:
            session._credentials = keys
