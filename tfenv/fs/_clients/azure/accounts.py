"""Which storage account adlfs's options and a URL name, and how its requests are authorized."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import os
import re
import weakref
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any
from urllib.parse import parse_qs, quote, urlencode, urlsplit

from adlfs import AzureBlobFileSystem
from azure.core.credentials import AzureSasCredential
from azure.core.pipeline import PipelineContext, PipelineRequest
from azure.core.pipeline.policies import AsyncBearerTokenCredentialPolicy
from azure.core.pipeline.transport import HttpRequest

from tfenv.clock import NANOS_PER_SECOND, SYSTEM_CLOCK
from tfenv.errors import InvalidArgumentError
from tfenv.fs._clients.client import require

PUBLIC_CLOUD = "core.windows.net"
_SCOPE = "https://storage.azure.com/.default"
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
        self.name: str | None = service.account_name or fs.account_name
        self.cloud = split_host(urlsplit(endpoint).hostname or "")[1]
        self._credential = credential = service.credential
        self._tokens = None
        if hasattr(credential, "get_token"):
            source: Any = _OffTheLoop(credential)
            self._tokens = AsyncBearerTokenCredentialPolicy(source, _SCOPE)
        elif self.has_identity:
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

    async def authorized(self, method: str, url: str, headers: dict[str, str]) -> dict[str, str]:
        """Return a request's headers, with the one that says who sends it."""
        if not self.has_identity:
            return headers
        request: Any = PipelineRequest(HttpRequest(method, url, headers), PipelineContext(None))
        if self._tokens:
            await self._tokens.on_request(request)
        else:
            self._credential.on_request(request)
        return dict(request.http_request.headers)


class _OffTheLoop:
    """A token credential of either kind, as one that never blocks the shared event loop."""

    def __init__(self, credential: Any) -> None:
        self._credential = credential

    async def get_token(self, *scopes: str, **details: Any) -> Any:
        token = await asyncio.to_thread(self._credential.get_token, *scopes, **details)
        return await token if inspect.isawaitable(token) else token
