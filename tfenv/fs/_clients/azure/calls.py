"""Single calls of the Blob service's REST interface."""

from __future__ import annotations

import contextlib
import email.utils
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import aiohttp
import yarl

from tfenv.clock import NANOS_PER_SECOND, SYSTEM_CLOCK
from tfenv.errors import UnavailableError
from tfenv.fs._clients.activity import Activity, Body, receive
from tfenv.fs._clients.azure.client import Client
from tfenv.fs._clients.azure.failures import from_reply
from tfenv.fs._clients.web import proxy_middlewares

_API_VERSION = "2021-12-02"
_LONGEST_ERROR_BYTES = 1 << 16


class Reply(NamedTuple):
    headers: Mapping[str, str]
    body: bytes


@dataclass(frozen=True, repr=False)
class Call:
    """One request about the blob or container `name`, as a `Send`. The log shows `operation`."""

    operation: str
    method: str
    name: str
    query: Mapping[str, object] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes = b""

    async def __call__(self, client: Client, activity: Activity) -> Reply:
        async with self.opened(client, activity) as response:
            return Reply(response.headers, await receive(response.content.read, activity))

    @contextlib.asynccontextmanager
    async def opened(
        self, client: Client, activity: Activity
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send the request, and yield a successful reply whose body has yet to be read."""
        activity.describe(self.operation, f"az://{self.name}{self._listed}")
        account = client.account_of(self.name)
        limit = {"timeout": client.server_seconds} if client.server_seconds else {}
        url = account.url(self.name, {**self.query, **limit})
        bodies_before = activity.bodies_sent

        async def count(request: Any, send: Any) -> Any:
            activity.bodies_sent += 1
            return await send(request)

        async def send_once(headers: dict[str, str]) -> aiohttp.ClientResponse:
            activity.bodies_sent = bodies_before  # One whose token was refused has done nothing.
            return await client.session().request(
                self.method,
                yarl.URL(url, encoded=True),
                headers=headers,
                data=Body(self.body, activity) if self.body else None,
                # A `Body` counts its own repeats, but a write of nothing may take effect too.
                middlewares=[count] * (self.method == "PUT" and not self.body)
                + proxy_middlewares(),
                allow_redirects=False,
                ssl=account.tls,
            )

        try:
            response = await account.send(self.method, url, self._all_headers(), send_once)
        except aiohttp.ClientResponseError as error:
            # This kind of error holds the request's credentials, so it is not given as the cause.
            raise UnavailableError(f"The reply was unusable: {error.message[:100]!r}") from None
        async with response:
            if response.status >= 300:
                body = await receive(response.content.read, activity, _LONGEST_ERROR_BYTES)
                raise from_reply(account, response.status, response.headers, body)
            yield response

    @property
    def _listed(self) -> str:
        return f"/{self.query.get('prefix', '')}" if self.query.get("comp") == "list" else ""

    def _all_headers(self) -> dict[str, str]:
        now = email.utils.formatdate(SYSTEM_CLOCK.now_nanos() // NANOS_PER_SECOND, usegmt=True)
        headers = {"User-Agent": "tfenv", "x-ms-version": _API_VERSION, "x-ms-date": now}
        if self.method == "PUT":
            headers["Content-Length"] = str(len(self.body))
            headers["Content-Type"] = "application/octet-stream"
        return {**headers, **self.headers}


def get_properties(name: str) -> Call:
    return Call("GetBlobProperties", "HEAD", name)
