"""The process's endpoints, and the settings that lead clients to one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import final

from tfenv.testing._s3.endpoint import Endpoint, Served

# Both are by the id of the process, since a forked child has none of its parent's threads.
_main: dict[int, Endpoint] = {}
_spare: dict[int, list[Endpoint]] = {}


@final
@dataclass(frozen=True)
class S3Server:
    """Where `FakeEnv.serve_s3` serves the fake's buckets."""

    __module__ = "tfenv.testing"

    endpoint_url: str
    """The address to give a client, such as `http://127.0.0.1:40123`."""

    @property
    def environ(self) -> dict[str, str]:
        """The environment variables that lead S3 clients here, with dummy keys."""
        host = self.endpoint_url.removeprefix("http://")
        region = os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION") or "us-east-1"
        settings = {
            # AWS_ENDPOINT_URL would take the other services of AWS too, which moto may be mocking.
            "AWS_ENDPOINT_URL_S3": self.endpoint_url,
            "AWS_ACCESS_KEY_ID": "tfenv",
            "AWS_SECRET_ACCESS_KEY": "tfenv-dummy",
            "AWS_REGION": region,
            "AWS_DEFAULT_REGION": os.getenv("AWS_DEFAULT_REGION") or region,
            "AWS_ALLOW_HTTP": "true",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "false",
            "RCLONE_S3_ENDPOINT": self.endpoint_url,
            "DUCKDB_S3_ENDPOINT": host,
            "DUCKDB_S3_USE_SSL": "false",
        }
        # Some clients prefer these, which are set only where they would lead elsewhere.
        settings |= {name: self.endpoint_url for name in OTHER_ENDPOINTS if os.getenv(name)}
        if any(os.getenv(name) or os.getenv(name.upper()) for name in _PROXIES):
            spared = os.getenv("no_proxy") or os.getenv("NO_PROXY") or ""
            spared = spared if spared == "*" else f"{spared},127.0.0.1".lstrip(",")
            settings |= {"no_proxy": spared, "NO_PROXY": spared}
        return settings


OTHER_ENDPOINTS = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT", "FSSPEC_S3_ENDPOINT_URL", "S3_ENDPOINT_URL")
_PROXIES = ("http_proxy", "https_proxy", "all_proxy")


def main_endpoint() -> Endpoint:
    """Return the endpoint that serves the default Env, and the signed links of any fake."""
    return _main.get(os.getpid()) or _main.setdefault(os.getpid(), Endpoint())


@contextlib.contextmanager
def serving(served: Served) -> Iterator[S3Server]:
    main = _main.get(os.getpid())
    if main and main.served and main.served.backends is served.backends:
        yield S3Server(main.url)
        return
    spare = _spare.setdefault(os.getpid(), [])
    try:
        endpoint = spare.pop()
    except IndexError:
        endpoint = Endpoint()
    endpoint.served = served
    try:
        yield S3Server(endpoint.url)
    finally:
        endpoint.served = None
        spare.append(endpoint)
