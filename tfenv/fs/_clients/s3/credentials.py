"""Keys in `~/.aws`, which botocore reads only once, though other tools renew them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from botocore.exceptions import ClientError

_FILES = ("shared-credentials-file", "config-file")
# A refused HEAD has no body, so its code is only the status.
_REFUSALS = (
    *("ExpiredToken", "InvalidAccessKeyId", "InvalidToken", "InvalidTokenId"),
    *("SignatureDoesNotMatch", "TokenRefreshRequired", "400", "403"),
)


async def with_current_keys(fs: Any, client: Any, send: Callable[[], Awaitable[Any]]) -> Any:
    """Send a request, and once more if its keys are refused and their file now has others."""
    keys = client._get_credentials()
    if getattr(keys, "method", None) not in _FILES:
        return await send()
    used = keys.access_key, keys.secret_key, keys.token
    try:
        return await send()
    except ClientError as error:
        if error.response.get("Error", {}).get("Code") not in _REFUSALS:
            raise
        await read_keys_again(fs, client)
        if (keys.access_key, keys.secret_key, keys.token) == used:
            raise
    return await send()


async def read_keys_again(fs: Any, client: Any) -> None:
    keys = client._get_credentials()
    if getattr(keys, "method", None) in _FILES:
        provider = fs.session.get_component("credential_provider").get_provider(keys.method)
        if new := await provider.load():
            keys.access_key, keys.secret_key, keys.token = new.access_key, new.secret_key, new.token
