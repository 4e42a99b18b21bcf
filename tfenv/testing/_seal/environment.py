"""The environment variables that steer clients of the clouds, in any language."""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import Callable, Iterator, Mapping

from tfenv.testing._s3.endpoint import OTHER_CLOUD
from tfenv.testing._s3.serving import S3Server

# These would go with the real keys, or make a client refuse an endpoint that is an address.
_UNSET = (
    *("AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN", "AWS_CREDENTIAL_EXPIRATION"),
    *("AWS_USE_DUALSTACK_ENDPOINT", "AWS_USE_FIPS_ENDPOINT", "AWS_VIRTUAL_HOSTED_STYLE_REQUEST"),
)
_AZURE_KEY = "dGZlbnYtZHVtbXk="

Settings = Mapping[str, str | None]
# For each variable that a block could not restore, this has its value inside and the one outside.
_left_to_others: dict[str, tuple[str | None, str | None]] = {}


def _refusing_other_clouds(url: str) -> dict[str, str]:
    url += OTHER_CLOUD
    return {
        "STORAGE_EMULATOR_HOST": url,
        "CLOUD_STORAGE_EMULATOR_ENDPOINT": url,
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE": url + "/",
        "GOOGLE_BASE_URL": url,
        "GOOGLE_BEARER_TOKEN": "tfenv",  # With none, a client would ask a metadata server for one.
        "RCLONE_GCS_ENDPOINT": url + "/",
        "AZURE_STORAGE_CONNECTION_STRING": (
            f"AccountName=tfenv;AccountKey={_AZURE_KEY};BlobEndpoint={url}"
        ),
        "AZURE_STORAGE_ENDPOINT": url,
        "AZURE_STORAGE_ACCOUNT_KEY": _AZURE_KEY,
        "AZURE_ALLOW_HTTP": "true",
        "RCLONE_AZUREBLOB_ENDPOINT": url,
    }


@contextlib.contextmanager
def leading_to(url: str) -> Iterator[tuple[Settings, Callable[[], None]]]:
    """Set the variables for a block. Yield the values that they had, and what sets them again."""
    settings = {**dict.fromkeys(_UNSET), **S3Server(url).environ, **_refusing_other_clouds(url)}
    # Rust's clients would prefer the variable for S3 even to an endpoint that they were given.
    settings |= {"AWS_ENDPOINT_URL": url, "AWS_ENDPOINT_URL_S3": None}
    settings["POLARS_CREDENTIAL_PROVIDER_BUILDER_CACHE_SIZE"] = "0"  # It would keep dummy keys.
    before = {name: os.environ.get(name) for name in settings}
    try:
        _set(settings)
        yield before, lambda: _set({k: v for k, v in settings.items() if os.environ.get(k) != v})
    finally:
        # What the block's own code has set is left to that code, which may be a wider fixture.
        ours = {name for name, value in settings.items() if os.environ.get(name) == value}
        _set({name: before[name] for name in ours})
        _left_to_others.update({k: (settings[k], before[k]) for k in settings.keys() - ours})


def now() -> Settings:
    return collections.defaultdict(lambda: None, os.environ)


def restore_again() -> None:
    for name, (inside, outside) in [*_left_to_others.items()]:
        if os.environ.get(name) == inside:
            _set({name: outside})
            del _left_to_others[name]


def _set(settings: Settings) -> None:
    for name, value in settings.items():
        if value is not None:
            os.environ[name] = value
        elif name in os.environ:
            del os.environ[name]
