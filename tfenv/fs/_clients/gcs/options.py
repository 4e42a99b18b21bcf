"""What each of gcsfs's options means to tfenv."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import aiohttp

from tfenv._checks import whole_number
from tfenv.errors import InvalidArgumentError
from tfenv.fs._clients.client import warn_of_idle_options

_CHUNK_BYTES = 8 << 20
_CHUNK_UNIT = 256 << 10  # Every chunk of an upload but the last must be a multiple of this.
_REQUESTS_AT_ONCE = 32
_CONSISTENCIES = ("none", "size", "md5", "crc32c")

_HONOURED = (
    *("access", "batch_size", "block_size", "consistency", "endpoint_url", "loop", "project"),
    *("requester_pays", "requests_timeout", "session_kwargs", "timeout", "token", "version_aware"),
)
# tfenv meets these by making its own client, caching nothing and creating no bucket.
_MET = (
    *("asynchronous", "skip_instance_cache", "default_location"),
    *("cache_timeout", "listings_expiry_time", "max_paths", "use_listings_cache"),
    *("check_connection", "secure_serialize"),  # gcsfs has deprecated these two.
)
_IDLE = (
    *("cache_type", "max_mrd_pool_cache_queue_size", "memmove_max_workers", "mrd_pool_cache_size"),
    *("parallel_upload", "parallel_upload_segment_size", "parallel_upload_threshold"),
)


class Settings(NamedTuple):
    """The options that tfenv applies itself. gcsfs applies those for credentials and sessions."""

    consistency: str
    chunk_bytes: int
    requests_at_once: int
    timeout: aiohttp.ClientTimeout


def check_names(options: Mapping[str, Any]) -> None:
    """Refuse what gcsfs would take and never use, such as a misspelled option."""
    given = {name for name, value in options.items() if value not in (None, False)}
    if unknown := given.difference(_HONOURED, _MET, _IDLE):
        raise InvalidArgumentError(f"tfenv cannot apply these options to GCS: {sorted(unknown)}")
    warn_of_idle_options("gcsfs", options, *_IDLE)


def settings_from(options: Mapping[str, Any]) -> Settings:
    consistency = options.get("consistency") or "none"
    if consistency not in _CONSISTENCIES:
        reason = f"consistency must be one of {', '.join(_CONSISTENCIES)}, not {consistency!r}"
        raise InvalidArgumentError(reason)
    block = whole_number(options.get("block_size") or _CHUNK_BYTES, "block_size", at_least=1)
    batch = options.get("batch_size") or _REQUESTS_AT_ONCE
    if batch == -1:  # This is fsspec's word for no limit.
        batch = _REQUESTS_AT_ONCE
    return Settings(
        consistency,
        -(-block // _CHUNK_UNIT) * _CHUNK_UNIT,
        whole_number(batch, "batch_size", at_least=1),
        _timeout(options),
    )


def _timeout(options: Mapping[str, Any]) -> aiohttp.ClientTimeout:
    session = options.get("session_kwargs") or {}
    whole = options.get("requests_timeout") or session.get("timeout") or session.get("read_timeout")
    if isinstance(whole, aiohttp.ClientTimeout):
        return whole
    silence = _seconds(options.get("timeout"), "timeout")
    return aiohttp.ClientTimeout(
        total=_seconds(whole, "requests_timeout"),
        connect=session.get("conn_timeout"),
        sock_connect=silence,
        sock_read=silence,
    )


def _seconds(value: Any, what: str) -> float | None:
    if value is None or (isinstance(value, int | float) and value >= 0):
        return value or None
    raise InvalidArgumentError(f"{what} must be a number of seconds, not {value!r}")
