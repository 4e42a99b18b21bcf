"""Access tokens, from the credentials that gcsfs has found."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

from google.auth import exceptions
from google.auth.transport import DEFAULT_RETRYABLE_STATUS_CODES
from google.auth.transport.requests import Request

from tfenv.errors import OpError, UnauthenticatedError, UnavailableError
from tfenv.fs._clients.client import from_status
from tfenv.fs._log import logged_request


class Tokens:
    """Signs requests. gcsfs's own way refreshes on the event loop, which every store shares."""

    def __init__(self, credentials: Any) -> None:
        self._credentials = credentials
        self._refreshing = asyncio.Lock()

    async def sign(self, headers: dict[str, str], stall_seconds: float) -> None:
        credentials = self._credentials
        if credentials is None:
            return
        if not credentials.valid:
            async with self._refreshing:
                if not credentials.valid:
                    await asyncio.to_thread(credentials.refresh, SingleAttempt(stall_seconds))
        credentials.apply(headers)

    async def renew(self, refused: dict[str, str], stall_seconds: float) -> bool:
        """Sign a refused request's headers with a new token. Return False if there is none."""
        credentials, before = self._credentials, dict(refused)
        if credentials is None:
            return False
        async with self._refreshing:
            credentials.apply(refused)  # Another request may have renewed the token.
            if refused == before:
                with contextlib.suppress(exceptions.RefreshError):  # A bare token has no renewal.
                    await asyncio.to_thread(credentials.refresh, SingleAttempt(stall_seconds))
                credentials.apply(refused)
        return refused != before


class SingleAttempt(Request):
    """A transport that leaves retries and time limits to tfenv."""

    def __init__(self, stall_seconds: float) -> None:
        super().__init__()
        self._stall_seconds = stall_seconds

    def __call__(self, url: str, *args: Any, **kwargs: Any) -> Any:
        kwargs["timeout"] = self._stall_seconds
        with logged_request("token", url):
            reply = super().__call__(url, *args, **kwargs)  # type: ignore[no-untyped-call]
            if reply.status in (*DEFAULT_RETRYABLE_STATUS_CODES, 502):
                advice = reply.headers.get("Retry-After")
                raise from_status(reply.status, "No access token was issued", retry_after=advice)
        return reply


def classify_auth(error: exceptions.GoogleAuthError) -> OpError:
    # Some kinds of credentials wrap a failure to connect in a `RefreshError`.
    is_lost = any(isinstance(each, exceptions.TransportError) for each in (error, error.__cause__))
    return (UnavailableError if is_lost or error.retryable else UnauthenticatedError)(str(error))
