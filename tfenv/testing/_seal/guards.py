"""Python clients that the environment cannot steer, as those made before the block.

A request of botocore's is sent to the fake instead. Any other is refused before it leaves.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from tfenv.clock import NANOS_PER_SECOND
from tfenv.testing._s3.endpoint import Endpoint
from tfenv.testing._s3.routes import EXPIRY
from tfenv.testing._s3.serving import OTHER_ENDPOINTS
from tfenv.testing._seal.environment import Settings
from tfenv.testing._seal.patches import Patches

_AWS = r"\.amazonaws\.com(\.cn)?"
_BUCKET_ON_AWS = re.compile(
    rf"(?:(.+)\.)?s3(?!-(?:accesspoint|control|object|outposts))(?:-[-\w]+)?(?:\.[-\w]+){{0,2}}{_AWS}"
)
_CLOUD_STORE = re.compile(
    rf"(.+\.)?(s3(express)?(-[-\w]+)?(\.[-\w]+){{0,2}}{_AWS}"
    r"|storage(\.mtls|\.[-\w]+\.rep)?\.googleapis\.com"
    r"|(blob|dfs)\.(core\.(windows|usgovcloudapi)\.net|core\.chinacloudapi\.cn|storage\.azure\.net))"
)
_OF_STORES_ALONE = (
    *("AWS_ENDPOINT_URL_S3", "FSSPEC_S3_ENDPOINT_URL", "S3_ENDPOINT_URL"),
    *("STORAGE_EMULATOR_HOST", "AZURE_STORAGE_ENDPOINT"),
)
_THIS_MACHINE = re.compile(r"(.+\.)?localhost|127(\.\d+){3}|0\.0\.0\.0|::1?")

Address = tuple[str, int]


@dataclass
class Elsewhere:
    """The endpoint of another process."""

    url: str
    served: None = None

    @property
    def host(self) -> str:
        return self.url.removeprefix("http://")


def address_of(url: str) -> Address:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        return (parts.hostname or "").rstrip("."), parts.port or (80, 443)[parts.scheme == "https"]
    return "", 0


class Guard:
    """Knows the real stores: the clouds' own hosts, and those that the environment had named."""

    steers = True  # The environment leads a client that names no endpoint to the fake.

    def __init__(self, endpoint: Endpoint | Elsewhere, before: Settings) -> None:
        self.endpoint, self._before = endpoint, before

    def install(self, patches: Patches) -> None:
        patches.wrap("http.client", "HTTPConnection.putrequest", self.before_http)
        patches.wrap("urllib3.connectionpool", "HTTPConnectionPool.urlopen", self.before_http)
        patches.wrap("aiohttp.connector", "BaseConnector.connect", self.before_aiohttp)
        if not self.steers:
            return
        patches.wrap("botocore.endpoint", "Endpoint.create_request", self.before_botocore)
        patches.wrap("aiobotocore.endpoint", "AioEndpoint.create_request", self.before_botocore)
        from_environment = "ConfiguredEndpointProvider._get_endpoint_url_environment_global"
        patches.wrap("botocore.configprovider", from_environment, self.for_other_services)
        patches.wrap("botocore.auth", "S3SigV4QueryAuth.add_auth", self.after_signing)
        patches.wrap("botocore.auth", "HmacV1QueryAuth.add_auth", self.after_signing)

    def out_of_reach(self, what: str) -> RuntimeError:
        # Clients would take an OSError for a bad network, and try again for minutes.
        return RuntimeError(
            f"{what} is a real store, and a FakeEnv is the default Env. Make the client inside the"
            " test, with no endpoint, and use gs:// or az:// through the Env or fsspec. To reach"
            " the real store, pass real_cloud=True to use_env or to the marker pytest.mark.tfenv"
        )

    def _addresses(self, urls: Iterable[str | None]) -> set[Address]:
        return {address_of(url) for url in urls if url} - {address_of(self.endpoint.url)}

    @functools.cached_property
    def _stores(self) -> set[Address]:
        azure = self._before["AZURE_STORAGE_CONNECTION_STRING"] or ""
        named = [*map(self._before.get, _OF_STORES_ALONE)]
        return self._addresses(named + re.findall("(?i)BlobEndpoint=([^;]+)", azure))

    @functools.cached_property
    def _s3_endpoints(self) -> set[Address]:
        """These may serve other services of AWS too, so only their requests for S3 are ours."""
        named = [*map(self._before.get, ("AWS_ENDPOINT_URL_S3", *OTHER_ENDPOINTS))]
        profiles = os.path.expanduser(os.getenv("AWS_CONFIG_FILE", "~/.aws/config"))
        with contextlib.suppress(OSError), open(profiles, errors="replace") as file:
            named += re.findall(r"(?m)^\s*endpoint_url\s*=\s*(\S+)", file.read())
        return self._addresses(named)

    def is_real(self, url: str) -> bool:
        """An empty `url` stands for that of a client which was given none."""
        return not url or self._is_a_store(*address_of(url)) or self.path_on_fake(url) is not None

    def _is_a_store(self, host: str, port: int) -> bool:
        host = host.lower().rstrip(".")
        return bool(_CLOUD_STORE.fullmatch(host)) or (host, port) in self._stores

    def path_on_fake(self, url: str) -> str | None:
        """Return the path and query that a URL of a real S3 has on the fake, or else None."""
        host, port = address_of(url)
        rest = "".join(url.partition("://")[2].partition("/")[1:]) or "/"
        buckets = [
            host.removesuffix(name).removesuffix(".")
            for name, number in self._s3_endpoints
            if number == port and f".{host}".endswith(f".{name}")
        ]
        if found := _BUCKET_ON_AWS.fullmatch(host):
            buckets.append(found[1] or "")
        return f"/{buckets[0]}{rest}" if buckets and buckets[0] else rest if buckets else None

    def check(self, host: str, port: int) -> None:
        if self._is_a_store(host, port):
            raise self.out_of_reach(host)

    def before_botocore(
        self, original: Callable[..., Any], sender: Any, params: Any, operation_model: Any = None
    ) -> Any:
        is_s3 = operation_model and operation_model.service_model.service_name == "s3"
        if is_s3 and (path := self.path_on_fake(params["url"])) is not None:
            params["url"] = self.endpoint.url + path
            # The client may have no keys, or real ones that it would have to refresh.
            params["context"].update(auth_type="none", signing={})
        return original(sender, params, operation_model)

    def for_other_services(self, original: Callable[..., Any], provider: Any) -> Any:
        """Keep botocore's clients of other services where they were, since moto may mock them."""
        url = original(provider)
        is_misled = url == self.endpoint.url and provider._client_name != "s3"
        return self._before["AWS_ENDPOINT_URL"] if is_misled else url

    def after_signing(self, original: Callable[..., Any], signer: Any, request: Any) -> None:
        """Lead a signed URL to the fake, and let it expire by the fake's clock."""
        original(signer, request)
        if (path := self.path_on_fake(request.url)) is not None:
            request.url = self.endpoint.url + path
        if (served := self.endpoint.served) and request.url.startswith(self.endpoint.url + "/"):
            deadline = served.store.now() + int(signer._expires) * NANOS_PER_SECOND
            request.url += f"&{EXPIRY}={max(deadline, 0)}"

    def before_http(
        self, original: Callable[..., Any], via: Any, method: str, url: str, *args: Any, **more: Any
    ) -> Any:
        """Check a request of a connection or of a pool, either of which may be a proxy's."""
        if str(url).startswith(("http://", "https://")):
            self.check(*address_of(url))
        elif port := getattr(via, "_tunnel_port", None):
            self.check(via._tunnel_host, port)
        else:
            self.check(via.host, via.port or (80, 443)[getattr(via, "scheme", "") == "https"])
        return original(via, method, url, *args, **more)

    def before_aiohttp(
        self, original: Callable[..., Any], connector: Any, req: Any, *args: Any, **more: Any
    ) -> Any:
        self.check(req.url.host or "", req.url.port)
        return original(connector, req, *args, **more)


class Fence(Guard):
    """Refuses a real store, and leads nobody to a fake, as befits a fixture that outlasts one.

    Such a fixture may start a server or a mock of its own. So a store on this machine is not real,
    and a request of Python's is checked only as it leaves, when a mock has had its turn.
    """

    steers = False

    def out_of_reach(self, what: str) -> RuntimeError:
        return RuntimeError(
            f"{what} is a real store, and every test that uses this fixture runs on a FakeEnv. To"
            " fill the fake's buckets, give the fixture the scope of a function. To reach the real"
            " store, do so inside `with use_env(Env(), real_cloud=True):`"
        )

    def _addresses(self, urls: Iterable[str | None]) -> set[Address]:
        return {each for each in super()._addresses(urls) if not _THIS_MACHINE.fullmatch(each[0])}

    def is_real(self, url: str) -> bool:
        named = map(os.getenv, ("AWS_ENDPOINT_URL_S3", *OTHER_ENDPOINTS))
        return super().is_real(url or next(filter(None, named), ""))

    def check(self, host: str, port: int) -> None:
        if self.is_real(f"http://{host}:{port}"):
            raise self.out_of_reach(host)
