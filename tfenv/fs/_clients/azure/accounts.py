"""Which storage account adlfs's options and a URL name, and how its requests are authorized."""

from __future__ import annotations

import contextlib
import inspect
import os
import re
import ssl
import weakref
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any
from urllib.parse import parse_qs, quote, urlencode, urlsplit

from adlfs import AzureBlobFileSystem
from azure.core.credentials import AzureSasCredential
from azure.core.pipeline import PipelineContext, PipelineRequest
from azure.core.pipeline.transport import HttpRequest
from azure.storage.blob import generate_blob_sas

from tfenv.clock import NANOS_PER_SECOND, SYSTEM_CLOCK
from tfenv.errors import InvalidArgumentError
from tfenv.fs._clients.azure.tokens import Sender, token_policy
from tfenv.fs._clients.client import require

PUBLIC_CLOUD = "core.windows.net"
_HOST = re.compile(r"([a-z0-9]+)(?:-secondary)?(?:\.(?:dfs|blob)\.([a-z0-9.-]+))?")
_CACHE_OPTIONS = {"use_listings_cache", "listings_expiry_time", "max_paths"}


def names_an_account(options: Mapping[str, Any]) -> bool:
    return bool(options.get("account_host")) or any(
        options.get(name) or os.getenv(f"AZURE_STORAGE_{name.upper()}")
        for name in ("account_name", "connection_string")
    )


def split_host(host: str) -> tuple[str | None, str | None]:
    """Return the account and the cloud in a host such as `account.dfs.core.windows.net`."""
    found = _HOST.fullmatch(host.lower())
    return (found[1], found[2]) if found else (None, None)


class Account:
    """One account's endpoint and credentials. Building it sends nothing."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        ours = {"skip_instance_cache": True, "asynchronous": False, "loop": None}
        fs = AzureBlobFileSystem(**{**options, **ours})
        # At exit, adlfs would close the caller's credential, and hang in a forked child.
        for reference in weakref.getweakrefs(fs):
            if isinstance(reference.__callback__, weakref.finalize):
                reference.__callback__.detach()
        require("adlfs", fs, "service_client")
        service = fs.service_client
        is_secondary = options.get("location_mode") == "secondary"
        url = service.secondary_endpoint if is_secondary else service.url
        # The SDK doubles the scheme of a secondary endpoint that a connection string spells out.
        endpoint, _, self._fixed_sas = re.sub(r"^\w+://(?=\w+://)", "", url).partition("?")
        self.endpoint: str = endpoint.rstrip("/")
        self.tls = ssl.create_default_context() if endpoint.startswith("https:") else True
        self.name: str | None = service.account_name or fs.account_name
        self.cloud = split_host(urlsplit(endpoint).hostname or "")[1]
        self._credential = credential = service.credential
        self.key: str | None = getattr(credential, "account_key", None)
        self.delegated_key: Any = None  # Without the account's own key, this signs links.
        self._tokens = token_policy(credential) if hasattr(credential, "get_token") else None
        if self.has_identity and not self._tokens:
            require("azure-storage-blob", credential, "on_request")
        # This is the credential that adlfs has made, if any, which is ours to close.
        self.own_credential = None if options.get("credential") else fs.credential
        self._check(options)

    def _check(self, options: Mapping[str, Any]) -> None:
        if (wanted := options.get("account_name")) and wanted != self.name:
            raise InvalidArgumentError(
                f"account_name is {wanted!r}, but the credential or the connection string (perhaps"
                f" from AZURE_STORAGE_CONNECTION_STRING) is for the account {self.name!r}"
            )
        known = inspect.signature(AzureBlobFileSystem.__init__).parameters.keys() | _CACHE_OPTIONS
        # adlfs gives the options that it does not know to this one class, or else drops them.
        is_passed_on = type(self.own_credential).__name__ == "DefaultAzureCredential"
        unused = set() if is_passed_on else options.keys() - known - {"skip_instance_cache"}
        if options.get("request_session") is not None:
            unused.add("request_session")
        if unused:
            raise InvalidArgumentError(f"The Azure backend cannot use the options {sorted(unused)}")

    @property
    def has_identity(self) -> bool:
        """Say whether requests carry a key or a token, rather than a SAS or nothing."""
        return not isinstance(self._credential, AzureSasCredential | None)

    @property
    def sas(self) -> str:
        is_renewable = isinstance(self._credential, AzureSasCredential)
        return str(self._credential.signature.lstrip("?") if is_renewable else self._fixed_sas)

    def sas_has_expired(self) -> bool:
        with contextlib.suppress(KeyError, ValueError):
            end = datetime.fromisoformat(parse_qs(self.sas)["se"][0])
            seconds = end.replace(tzinfo=end.tzinfo or UTC).timestamp()
            return seconds * NANOS_PER_SECOND < SYSTEM_CLOCK.now_nanos()
        return False

    def url(self, name: str, query: Mapping[str, object]) -> str:
        bucket, slash, key = name.partition("/")
        path = quote(bucket.partition("@")[0] + slash + key, safe="/$")
        parameters = "&".join(filter(None, [urlencode(query, quote_via=quote), self.sas]))
        return f"{self.endpoint}/{path}?{parameters}".removesuffix("?")

    async def send(self, method: str, url: str, headers: dict[str, str], sender: Sender) -> Any:
        """Have `sender` send a request's headers, with the one that says who sends it."""
        request: Any = PipelineRequest(HttpRequest(method, url, headers), PipelineContext(None))
        if self._tokens:
            request.context["sender"] = sender
            return (await self._tokens.send(request)).http_response.reply
        if self.has_identity:
            self._credential.on_request(request)
        return await sender(dict(request.http_request.headers))

    async def as_source(self, name: str) -> dict[str, str]:
        """Return the headers with which the server can read a blob for a copy of its blocks."""
        url = self.url(name, {})
        if self._tokens:
            request: Any = PipelineRequest(HttpRequest("GET", url), PipelineContext(None))
            await self._tokens.on_request(request)
            token = request.http_request.headers["Authorization"]
            return {"x-ms-copy-source": url, "x-ms-copy-source-authorization": token}
        if self.has_identity:  # A key signs only the request itself, and not its source.
            container, _, key = name.partition("/")
            end = datetime.fromtimestamp(SYSTEM_CLOCK.now_nanos() // NANOS_PER_SECOND + 3600, UTC)
            terms = {"account_key": self._credential.account_key, "permission": "r", "expiry": end}
            url += "?" + generate_blob_sas(str(self.name), container.split("@")[0], key, **terms)
        return {"x-ms-copy-source": url}
