"""Signed links: a shared access signature for one blob, made by Azure's own library."""

from __future__ import annotations

from datetime import UTC, datetime

from azure.storage.blob import UserDelegationKey, generate_blob_sas

from tfenv.clock import NANOS_PER_SECOND, SYSTEM_CLOCK
from tfenv.errors import InvalidArgumentError, UnauthenticatedError
from tfenv.fs._clients.activity import Activity
from tfenv.fs._clients.azure.blobs import parsed
from tfenv.fs._clients.azure.calls import Call
from tfenv.fs._clients.azure.client import Client
from tfenv.fs._objects.store import Link
from tfenv.fs._schemes import WEEK_SECONDS

# A delegated key begins this much earlier and ends this much later than the link that it is
# fetched for. That allows for the server's clock, and lets it sign the links that follow.
_SPARE_SECONDS = 900
_FIELDS_OF_A_KEY = ("Oid", "Tid", "Start", "Expiry", "Service", "Version")


async def sign(name: str, link: Link, client: Client, activity: Activity) -> str:
    account, (bucket, _, key) = client.account_of(name), name.partition("/")
    if not account.has_identity:
        raise UnauthenticatedError(
            "A SAS token or an anonymous client cannot sign a link; that needs the account's key,"
            " or a token credential"
        )
    now = SYSTEM_CLOCK.now_nanos() // NANOS_PER_SECOND
    end = _text_of(now + link.expires)
    if account.key is None and link.expires > WEEK_SECONDS:
        reason = (
            f"Without the account's key, a link lasts at most 7 days ({WEEK_SECONDS:,} seconds)"
        )
        raise InvalidArgumentError(reason)
    if account.key is None and getattr(account.delegated_key, "signed_expiry", "") < end:
        fetch = _key_request(bucket, now, min(link.expires + _SPARE_SECONDS, WEEK_SECONDS))
        account.delegated_key = _key_in((await fetch(client, activity)).body)
    signature = generate_blob_sas(
        str(account.name),
        bucket.partition("@")[0],
        key,
        account_key=account.key,
        user_delegation_key=account.delegated_key,
        permission="r" if link.method == "GET" else "cw",
        expiry=end,
        content_type=link.content_type,
    )
    return f"{account.url(name, {}).partition('?')[0]}?{signature}"


def _text_of(seconds: int) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _key_request(bucket: str, now: int, seconds: int) -> Call:
    start, end = _text_of(now - _SPARE_SECONDS), _text_of(now + seconds)
    return Call(
        "GetUserDelegationKey",
        "POST",
        "".join(bucket.partition("@")[1:]),  # This names the account, and no container.
        {"restype": "service", "comp": "userdelegationkey"},
        {"Content-Type": "application/xml"},
        f"<KeyInfo><Start>{start}</Start><Expiry>{end}</Expiry></KeyInfo>".encode(),
    )


def _key_in(reply: bytes) -> UserDelegationKey:
    root, key = parsed(reply, "UserDelegationKey"), UserDelegationKey()  # type: ignore[no-untyped-call]
    for field in _FIELDS_OF_A_KEY:
        setattr(key, f"signed_{field.lower()}", root.findtext(f"Signed{field}", ""))
    key.value = root.findtext("Value")
    return key
