"""Signed links, made by Google's own library."""

from __future__ import annotations

import asyncio
from typing import Any

from google.auth import credentials as kinds
from google.auth import exceptions, iam
from google.oauth2 import service_account

from tfenv._interrupts import import_whole
from tfenv.errors import UnauthenticatedError
from tfenv.fs._clients.activity import Activity
from tfenv.fs._clients.gcs.calls import Client
from tfenv.fs._clients.gcs.credentials import SingleAttempt
from tfenv.fs._objects.store import Link


async def sign(name: str, link: Link, fs: Any, activity: Activity) -> str:
    client, credentials = fs.tfenv_client, fs.credentials.credentials
    if not isinstance(credentials, kinds.Signing):
        if not getattr(credentials, "service_account_email", None):
            raise UnauthenticatedError(
                "These credentials cannot sign a link, which needs those of a service account"
            )
        # On Google's own machines an account has no key, and asks the IAM service to sign.
        await client.tokens.sign({}, activity.stall_seconds)  # This also finds the account's name.
        account = credentials.service_account_email
        signer = iam.Signer(SingleAttempt(activity.stall_seconds), credentials, account)  # type: ignore[no-untyped-call]
        credentials = service_account.Credentials(signer, account, token_uri="")  # type: ignore[no-untyped-call]
    try:
        return await asyncio.to_thread(_signed, client, credentials, name, link)
    except exceptions.TransportError as error:
        if error.__cause__:  # The connection failed, and nobody has refused anything.
            raise
        raise UnauthenticatedError(
            f"To sign a link, the account needs iam.serviceAccounts.signBlob: {error}"
        ) from error


def _signed(client: Client, credentials: Any, name: str, link: Link) -> str:
    storage = import_whole("google.cloud.storage")
    bucket, _, key = name.partition("/")
    blob = storage.Client.create_anonymous_client().bucket(bucket).blob(key)
    url: str = blob.generate_signed_url(
        link.expires,
        api_access_endpoint=client.endpoint,
        method=link.method,
        credentials=credentials,
        version="v4",
        query_parameters={"userProject": client.payer} if client.payer else None,
        **{"response_type" if link.method == "GET" else "content_type": link.content_type},
    )
    return url
