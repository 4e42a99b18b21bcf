"""Bearer tokens, by the SDK's own policy, which renews them and answers the server's challenges."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from types import SimpleNamespace
from typing import Any, cast

import aiohttp
from azure.core.pipeline import PipelineResponse
from azure.storage.blob._shared.policies_async import AsyncStorageBearerTokenCredentialPolicy

_SCOPE = "https://storage.azure.com/.default"

# A `Sender` sends one request with these headers.
Sender = Callable[[dict[str, str]], Awaitable[aiohttp.ClientResponse]]


def token_policy(credential: Any) -> Any:
    """Build a policy whose `send` uses the `Sender` in its request's context."""
    policy = AsyncStorageBearerTokenCredentialPolicy(cast(Any, _OffTheLoop(credential)), _SCOPE)
    policy.next = cast(Any, SimpleNamespace(send=_send))
    return policy


async def _send(request: Any) -> Any:
    reply = await request.context["sender"](dict(request.http_request.headers))
    if reply.status == 401:  # The policy may drop this reply, which must not keep its connection.
        await reply.read()
    seen = SimpleNamespace(status_code=reply.status, headers=reply.headers, reason=reply.reason)
    seen.reply = reply
    return PipelineResponse(request.http_request, seen, request.context)


class _OffTheLoop:
    """A token credential of either kind, as one that never blocks the shared event loop.

    A fetch outlasts the attempt that began it, so a slow one is waited for, and not begun again.
    """

    def __init__(self, credential: Any) -> None:
        self._credential = credential
        self._fetches: dict[str, asyncio.Task[Any]] = {}

    async def get_token(self, *scopes: str, **details: Any) -> Any:
        async def fetch() -> Any:
            token = await asyncio.to_thread(self._credential.get_token, *scopes, **details)
            return await token if inspect.isawaitable(token) else token

        if (key := repr((scopes, details))) not in self._fetches:
            self._fetches[key] = asyncio.create_task(fetch())
        await asyncio.wait([task := self._fetches[key]])
        self._fetches.pop(key, None)
        return task.result()
