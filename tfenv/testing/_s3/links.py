"""The links of a fake's `signed_url`, which allow just what a real store's would."""

from __future__ import annotations

import hmac
import os
from collections.abc import Mapping
from urllib.parse import quote, urlencode

from tfenv.clock import NANOS_PER_SECOND
from tfenv.fs._objects.store import Link
from tfenv.testing._disk.store import FakeStore
from tfenv.testing._s3 import wire
from tfenv.testing._s3.replies import Refusal
from tfenv.testing._s3.routes import EXPIRY

_SIGNATURE = "X-Amz-Signature"
_SECRET = os.urandom(16)


def _signature(method: str, url: str, query: Mapping[str, str]) -> str:
    signed = [method, url, *sorted(item for item in query.items() if item[0] != _SIGNATURE)]
    return hmac.new(_SECRET, ascii(signed).encode(), "sha256").hexdigest()


def signed(address: str, store: FakeStore, name: str, link: Link) -> str:
    """Return a link below the endpoint's `address` for this store."""
    query = {EXPIRY: str(max(store.now() + link.expires * NANOS_PER_SECOND, 0))}
    if link.content_type:
        query["content-type" if link.method == "PUT" else "response-content-type"] = (
            link.content_type
        )
    query[_SIGNATURE] = _signature(link.method, f"{address}/{name}", query)
    return f"{address}/{quote(name)}?{urlencode(query, quote_via=quote)}"


def check(endpoint_url: str, store: FakeStore, request: wire.Request) -> None:
    """Refuse a request that its link does not allow."""
    query, headers = request.query, request.headers
    is_as_signed = (
        query.get(_SIGNATURE) == _signature(request.method, endpoint_url + request.path, query)
        and query.get("content-type") in (None, headers.get("content-type"))
        and not any(name.startswith("x-amz-") for name in headers)
    )
    if not is_as_signed:
        raise Refusal("AccessDenied", "The request is not the one that the link was signed for")
    if (store.scheme, request.method) == ("az", "PUT") and "x-ms-blob-type" not in headers:
        raise Refusal("InvalidRequest", "An upload to Azure needs x-ms-blob-type: BlockBlob")
