"""Clients in compiled code that the environment does not steer, as those made before the block.

Their requests cannot be seen from Python, so a client is checked when it is used, wherever it was
kept. One that is aimed at a real store gives way to a twin that reaches the fake, or is refused.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import inspect
import io
import itertools
import os
import re
import sys
import weakref
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, ModuleType
from typing import Any

from tfenv.fs._paths import scheme_of
from tfenv.fs._schemes import row_of
from tfenv.testing._seal.guards import Guard
from tfenv.testing._seal.patches import Patches, Wrapper

_PYARROWS_METHODS = (
    *("get_file_info", "create_dir", "delete_dir", "delete_dir_contents", "delete_file", "move"),
    *("copy_file", "open_input_file", "open_input_stream", "open_output_stream"),
    "open_append_stream",
)
_KEPT_BY_PYARROW = ("allow_", "background_", "check_", "default_")
_KEPT_BY_OBSTORE = ("bucket", "checksum_", "conditional_", "copy_")
_FRAGMENTS_METHODS = ("scanner", "to_batches", "to_table", "take", "head", "count_rows")
_MADE_ON = "_tfenv_made_on"
_MOST_PLAN_BYTES = 4 << 20

# A client takes many milliseconds to make, so each twin is kept, under its arguments.
_twins: dict[str, object] = {}
atexit.register(_twins.clear)  # Otherwise finalizers would run after their modules were emptied.
_serials = weakref.WeakKeyDictionary[object, int]()
_next_serial = itertools.count(1).__next__


class _Current:
    guard: Guard | None = None


@functools.cache
def _guarded(original: Any, wrapper: Wrapper) -> Any:
    """A module that is imported in one block keeps the result, which must work in the next."""
    if isinstance(original, classmethod | staticmethod):
        return type(original)(_guarded(original.__func__, wrapper))

    @functools.wraps(original)
    def guarded(*args: Any, **more: Any) -> Any:
        guard = _Current.guard
        return wrapper(guard, original, *args, **more) if guard else original(*args, **more)

    return guarded


def _guard_methods(patches: Patches, kind: Any, wrapper: Wrapper, *names: str) -> None:
    for name in names:
        if original := getattr(kind, "__dict__", {}).get(name):
            patches.replace(kind, name, _guarded(original, wrapper))


def _guard_functions(patches: Patches, module: object, wrapper: Wrapper, *names: str) -> None:
    originals = filter(inspect.isroutine, map(vars(module).get, names))
    patches.replace_everywhere({each: _guarded(each, wrapper) for each in originals})


def _twin(kind: Callable[..., object], **options: object) -> object:
    if (key := repr((kind, options))) not in _twins:
        _twins[key] = kind(**options)
    return _twins[key]


def _own_endpoint(options: Mapping[str, Any]) -> str:
    named = (v for k, v in options.items() if "endpoint" in k.lower() or "base_url" in k.lower())
    url = str(next(filter(None, named), ""))
    return url if not url or "://" in url else f"{options.get('scheme') or 'https'}://{url}"


def _is_real(guard: Guard, options: Mapping[str, Any]) -> bool:
    return guard.is_real(_own_endpoint(options))


def _is_in_a_bucket(place: object) -> bool:
    row = row_of(scheme_of(place)) if isinstance(place, str) else None
    return bool(row and row.key_rules)


def _checking_options(guard: Guard, original: Any, /, *args: Any, **more: Any) -> Any:
    """Refuse `storage_options` that name a real endpoint, as they do if read at import."""
    given = inspect.signature(original).bind(*args, **more).arguments
    place = next((given[name] for name in ("table_uri", "uri", "source") if name in given), None)
    is_local = isinstance(place, str | os.PathLike) and scheme_of(str(place)) in ("", "file")
    endpoint = _own_endpoint(given.get("storage_options") or {})
    if endpoint and not is_local and guard.is_real(endpoint):
        raise guard.out_of_reach("The endpoint in storage_options")
    if not guard.steers and _is_in_a_bucket(place) and guard.is_real(endpoint):
        raise guard.out_of_reach("The place of this table")
    return original(*args, **more)


# pyarrow


def _reaching(guard: Guard, options: dict[str, Any]) -> dict[str, Any]:
    kept = {k: v for k, v in options.items() if k.startswith(_KEPT_BY_PYARROW)}
    return kept | {"endpoint_override": guard.endpoint.host, "scheme": "http"}


@functools.cache
def _steered(original: Any) -> type:
    """pyarrow reads the environment only when it is given a URL."""

    class Alike(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return type.__instancecheck__(original if cls is S3FileSystem else cls, instance)

    class S3FileSystem(original, metaclass=Alike):  # type: ignore[misc]
        def __init__(self, **options: Any) -> None:
            if (guard := _Current.guard) and guard.steers and _is_real(guard, options):
                options |= _reaching(guard, options)
                for name in ("role_arn", "proxy_options", "force_virtual_addressing"):
                    options.pop(name, None)
            super().__init__(**options)

    return S3FileSystem


def _filesystem_for(guard: Guard, fs: Any) -> Any:
    if (kind := getattr(fs, "type_name", None)) == "subtree":
        base = fs.base_fs
        twin = _filesystem_for(guard, base)
        return fs if twin is base else type(fs)(fs.base_path, twin)
    if kind not in ("s3", "gcs", "abfs"):
        return fs
    options = inspect.unwrap(type(fs).__reduce__)(fs)[1][0]
    if not _is_real(guard, options):
        return fs
    if kind != "s3" or not guard.steers:
        raise guard.out_of_reach(f"This {type(fs).__name__}")
    return _twin(sys.modules["pyarrow._s3fs"].S3FileSystem, **_reaching(guard, options))


def _on_filesystem(guard: Guard, original: Any, fs: Any, /, *args: Any, **more: Any) -> Any:
    return original(_filesystem_for(guard, fs), *args, **more)


def _check_dataset(guard: Guard, dataset: Any) -> None:
    for child in getattr(dataset, "children", ()):
        _check_dataset(guard, child)
    if hasattr(type(dataset), "files"):
        # It has listed the real store, so it can have no twin.
        _check_fragment(guard, next(iter(dataset._get_fragments(None)), None))


def _check_fragment(guard: Guard, fragment: object) -> None:
    fs = getattr(fragment, "filesystem", None)
    if _filesystem_for(guard, fs) is not fs:
        raise guard.out_of_reach("The source of this dataset, which was opened before the test,")


def _on_fragment(guard: Guard, original: Any, /, fragment: Any, *args: Any, **more: Any) -> Any:
    _check_fragment(guard, fragment)
    return original(fragment, *args, **more)


def _on_dataset(guard: Guard, original: Any, dataset: Any, /, *args: Any, **more: Any) -> Any:
    _check_dataset(guard, dataset)
    return original(dataset, *args, **more)


def _guard_filesystems(patches: Patches, module: Any) -> None:
    _guard_methods(patches, module.FileSystem, _on_filesystem, *_PYARROWS_METHODS)
    # Datasets and Parquet files pass a filesystem through this, and then use it from C++.
    _guard_functions(patches, module, _on_filesystem, "_ensure_filesystem")
    if original := getattr(sys.modules.get("pyarrow._s3fs"), "S3FileSystem", None):
        _guard_methods(patches, original, _on_filesystem, "__reduce__")  # A worker gets the twin.
        if vars(module).get("S3FileSystem") is original:
            patches.replace(module, "S3FileSystem", _steered(original))


def _guard_datasets(patches: Patches, module: Any) -> None:
    _guard_methods(patches, module.Dataset, _on_dataset, "_scanner_options", "get_fragments")
    _guard_methods(patches, module.Fragment, _on_fragment, *_FRAGMENTS_METHODS)
    _guard_methods(patches, module.FileFragment, _on_fragment, "open")
    _guard_methods(patches, module.Scanner, _on_fragment, "from_fragment")


# obstore


def _store_for(guard: Guard, store: Any) -> Any:
    kinds = sys.modules["obstore.store"]
    if not isinstance(store, kinds.S3Store | kinds.GCSStore | kinds.AzureStore):
        return store
    if not _is_real(guard, config := store.config):
        return store
    if not (isinstance(store, kinds.S3Store) and guard.steers):
        raise guard.out_of_reach(f"This {type(store).__name__}")
    kept = {k: v for k, v in sorted(config.items()) if k.startswith(_KEPT_BY_OBSTORE)}
    client = {k: v for k, v in sorted((store.client_options or {}).items()) if "proxy" not in k}
    return _twin(
        kinds.S3Store,
        **kept,
        prefix=store.prefix,
        endpoint=guard.endpoint.url,
        retry_config=store.retry_config,
        client_options=client | {"allow_http": True},
    )


def _on_store(guard: Guard, original: Any, /, store: Any, *args: Any, **more: Any) -> Any:
    return original(_store_for(guard, store), *args, **more)


def _guard_obstore(patches: Patches, module: ModuleType) -> None:
    """A store's methods call the module's functions, which take the store first."""
    names = [k for k, v in vars(module).items() if type(v) is BuiltinFunctionType]
    _guard_functions(patches, module, _on_store, *(n for n in names if n != "parse_scheme"))


# deltalake and polars


def _serial_of_fake() -> int:
    served = _Current.guard and _Current.guard.endpoint.served
    return _serials.setdefault(served.backends, _next_serial()) if served else 0


def _get_raw_table(table: Any) -> Any:
    """A table holds what it has read of one store, so it can be used on no other."""
    if (raw := vars(table).get("_table")) is None:
        raise AttributeError("_table")
    if (guard := _Current.guard) and vars(table).get(_MADE_ON) != _serial_of_fake():
        is_in_a_bucket = _is_in_a_bucket(raw.table_uri())
        options = table._storage_options or {}
        was_on_a_fake = _MADE_ON in vars(table) and _own_endpoint(options) in (
            "",
            guard.endpoint.url,
        )
        if is_in_a_bucket and was_on_a_fake:
            raise RuntimeError("This DeltaTable was opened on another FakeEnv; open it again")
        if is_in_a_bucket and _is_real(guard, options):
            raise guard.out_of_reach(
                "The source of this DeltaTable, which was opened before the test,"
            )
    return raw


def _set_raw_table(table: Any, raw: object) -> None:
    vars(table).update({"_table": raw, _MADE_ON: _serial_of_fake()})


def _guard_deltalake(patches: Patches, module: Any) -> None:
    kind = module.DeltaTable
    patches.replace(kind, "_table", property(_get_raw_table, _set_raw_table))
    _guard_methods(patches, kind, _checking_options, "__init__", "create", "is_deltatable")
    _guard_functions(patches, module, _checking_options, "convert_to_deltalake")


class _StartOfPlan(io.BytesIO):
    """A plan holds the frames that it reads from memory, which may be very large."""

    def write(self, data: Any, /) -> int:
        if self.tell() > _MOST_PLAN_BYTES:
            raise OverflowError
        return super().write(data)


def _get_plan(frame: Any) -> Any:
    """An older query keeps its client, so each store in its plan is checked at its first use."""
    if (plan := vars(frame).get("_ldf")) is None:
        raise AttributeError("_ldf")
    if (guard := _Current.guard) and guard.steers and _MADE_ON not in vars(frame):
        text = _StartOfPlan()
        with contextlib.suppress(Exception):  # It is too long, or holds a function of Python's.
            plan.serialize_json(text)
        for config in re.findall(rb'"config":\{"(?:Aws|Gcp|Azure)":(.*?)\}', text.getvalue()):
            if _is_real(guard, dict(re.findall(r'\["(\w+)","(.*?)"\]', config.decode()))):
                raise guard.out_of_reach("The source of this LazyFrame, made before the test,")
        _set_plan(frame, plan)
    return plan


def _set_plan(frame: Any, plan: object) -> None:
    vars(frame)["_ldf"] = plan
    if _Current.guard and _Current.guard.steers:
        vars(frame)[_MADE_ON] = _serial_of_fake()


def _guard_queries(patches: Patches, module: Any) -> None:
    patches.replace(module.LazyFrame, "_ldf", property(_get_plan, _set_plan))


def _guard_polars(patches: Patches, module: ModuleType) -> None:
    """Each of polars' readers and writers shows its options to this function."""
    _guard_functions(patches, module, _checking_options, "_init_credential_provider_builder")


def _without_real_endpoint(guard: Guard, original: Any, provider: object) -> object:
    """polars would prefer the endpoint in a profile to the one in the environment."""
    options = original(provider)
    is_real = (endpoint := _own_endpoint(options)) and guard.is_real(endpoint)
    return {k: v for k, v in options.items() if not (is_real and "endpoint" in k)}


def _guard_profiles(patches: Patches, module: ModuleType) -> None:
    kind = getattr(module, "CredentialProviderAWS", None)
    if _Current.guard and _Current.guard.steers:
        _guard_methods(patches, kind, _without_real_endpoint, "_storage_update_options")


def install(patches: Patches, guard: Guard) -> None:
    patches.replace(_Current, "guard", guard)
    for name, protect in {
        "pyarrow.fs": _guard_filesystems,
        "pyarrow.dataset": _guard_datasets,
        "obstore": _guard_obstore,
        "deltalake": _guard_deltalake,
        "polars.lazyframe.frame": _guard_queries,
        "polars.io.cloud.credential_provider._builder": _guard_polars,
        "polars.io.cloud.credential_provider._providers": _guard_profiles,
    }.items():
        patches.when_imported(name, functools.partial(_unless_mocked, protect, patches))


def _unless_mocked(protect: Callable[[Patches, Any], None], patches: Patches, module: Any) -> None:
    if type(module) is ModuleType:
        protect(patches, module)
