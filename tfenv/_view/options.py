"""What becomes of the options that a library gives a view, for the filesystem or for one call.

One that may decide where the bytes go, as whom, or how they are protected is honoured or refused.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from tfenv.env import Env
from tfenv.errors import InvalidArgumentError, PermissionDeniedError
from tfenv.fs._backends import RealBackends
from tfenv.fs._forwarding import ForwardingFileSystem
from tfenv.fs._storage_options import (
    Options,
    StorageOptions,
    buckets_of,
    by_bucket,
    key_among,
    laid_over,
)
from tfenv.fs._write_options import HEADERS

# These only tune how another filesystem would move the same bytes.
_TUNING = frozenset(
    {"asynchronous", "loop", "auto_mkdir", "skip_instance_cache", "cache_regions", "version_aware"}
    | {"use_listings_cache", "listings_expiry_time", "max_paths", "cache_timeout", "refresh"}
    | {"block_size", "blocksize", "default_block_size", "chunksize", "chunk_size", "size"}
    | {"cache_type", "default_cache_type", "cache_options", "fill_cache", "default_fill_cache"}
    | {"batch_size", "max_concurrency", "concurrency", "callback", "on_error", "autocommit"}
    | {"recursive", "maxdepth", "exist_ok", "compression", "encoding", "errors", "newline"}
)
# pandas follows a refusal with `anon=True`, even to these, which have no such option.
_IN_PLACE_OF_ANON: StorageOptions = {"gs": {"token": "anon"}, "sftp": {}}
_IN_S3FS = {name.replace("-", ""): name for name in HEADERS}
_IN_GCSFS = {name.lower().replace("-", "_"): name for name in HEADERS}
ATTRIBUTES = frozenset(
    {"content_type", "ContentType", "metadata", "Metadata", "headers", "fixed_key_metadata"}
    | _IN_S3FS.keys()
)


def attributes(options: Mapping[str, Any]) -> dict[str, Any]:
    """Take a write's attributes, by tfenv's names or by those of s3fs and gcsfs."""
    fixed = options.get("fixed_key_metadata") or {}
    headers = {_IN_GCSFS.get(name, name): value for name, value in fixed.items()}
    headers |= {header: options[name] for name, header in _IN_S3FS.items() if options.get(name)}
    return {
        "content_type": options.get("content_type") or options.get("ContentType"),
        "metadata": options.get("metadata") or options.get("Metadata"),
        "headers": {**headers, **(options.get("headers") or {})} or None,
    }


def deciding(options: Mapping[str, Any], heeded: Iterable[str] = ()) -> dict[str, Any]:
    """Leave out the options that say nothing, that only tune, or that the caller heeds itself."""
    names = options.keys() - _TUNING - set(heeded)
    return {name: options[name] for name in sorted(names) if options[name] not in (None, {}, "")}


def is_real(env: Env) -> bool:
    return isinstance(env._files._backends, RealBackends)


def env_with(env: Env, family: str, given: Options) -> Env | None:
    """Return an Env like this one with `given` laid over its options, or None if this must do.

    What was registered for a scheme cannot be built again, and must not be passed by.
    """
    if not given or not is_real(env) or env._files.is_registered(family) or family == "file":
        return None
    if family in _IN_PLACE_OF_ANON and "anon" in given:
        others = {name: value for name, value in given.items() if name != "anon"}
        given = {**others, **_IN_PLACE_OF_ANON[family]} if given["anon"] else others
    state = env.__getstate__()
    own = state["storage_options"]
    wanted = {
        f"{family}://{key}" if key else family: laid_over(family, options, given)
        for key, options in by_bucket(family, own.get(family, {}), buckets_of(own, family)).items()
    }
    other = object.__new__(type(env))
    other.__setstate__({**state, "storage_options": {**own, **wanted}, "registered": {}})
    is_same = _in_effect(other, family) == _in_effect(env, family)
    return None if is_same else other


def check_for_filesystem(env: Env, family: str, given: Options, name: str) -> None:
    """Refuse the options that a registered filesystem does not have already, in this bucket."""
    if given and is_real(env) and env._files.is_registered(family):
        in_effect = _in_effect(env, family)
        own = in_effect[key_among(in_effect, name)]
        if unmet := [k for k, v in given.items() if (own.get(k) or None) != (v or None)]:
            # pandas follows a refusal with an anonymous try, whose error is the one that is seen.
            raise (PermissionDeniedError if unmet == ["anon"] else InvalidArgumentError)(
                f"{family}:// goes through a filesystem that was registered on an Env, which cannot"
                f" take the options {unmet} from a library; give them to the Env instead"
            )


def check_for_call(env: Env, family: str, call: str, given: Options) -> None:
    """Refuse the options of one call, unless the Env sends them with every request anyway."""
    if not given or not is_real(env):
        return
    sent = [each.get("s3_additional_kwargs") or {} for each in _in_effect(env, family).values()]
    # A false value asks for nothing, except in adlfs's `overwrite`, where a true one does not.
    asked = {name: value for name, value in given.items() if bool(value) != (name == "overwrite")}
    if unmet := [k for k, v in asked.items() if any(each.get(k) != v for each in sent)]:
        where = "s3_additional_kwargs in " if family == "s3" else ""
        raise InvalidArgumentError(
            f"{family}:// goes through an Env, which cannot apply {unmet} to one call of {call};"
            f" use {where}the storage_options of the filesystem or of the Env instead"
        )


def _in_effect(env: Env, family: str) -> StorageOptions:
    fs = env.get_file_system(family)
    # SFTP's settings are on the wrapper that retries its calls, so `backend_of` would pass them.
    while isinstance(fs, ForwardingFileSystem) and not getattr(fs, "settings", None):
        fs = fs._inner
    settings = getattr(fs, "settings", None) or {}
    return by_bucket(family, settings.get("options", {}), settings.get("buckets", {}))
