"""Which operation a request asks for. What no row allows is refused, and never ignored."""

from __future__ import annotations

import calendar
import contextlib
import re
import time
from collections.abc import Callable, Mapping

from tfenv.errors import InvalidArgumentError
from tfenv.testing._disk.store import FakeStore
from tfenv.testing._s3 import buckets, checksums, multipart, objects, wire
from tfenv.testing._s3.call import Call, ReplacedMeanwhile
from tfenv.testing._s3.replies import Refusal, Reply, not_implemented

# A signed URL may have this parameter, which is its last moment on the fake clock, in nanoseconds.
EXPIRY = "x-tfenv-expires"

_LISTING = "prefix delimiter encoding-type"
_READING = " ".join(["partNumber", *objects.OVERRIDES])
# A row is for a method on the service, a bucket or a key. It has the parameter that selects it, if
# any, and the others that it takes. The first row that fits is the one.
_ROUTES: dict[str, list[tuple[str, str, Callable[[Call], Reply]]]] = {
    "GET service": [("", "prefix max-buckets continuation-token", buckets.list_buckets)],
    "GET bucket": [
        ("uploads", f"{_LISTING} max-uploads key-marker upload-id-marker", multipart.list_uploads),
        ("location", "", buckets.location),
        ("versioning", "", buckets.versioning),
        (
            "list-type",
            f"{_LISTING} max-keys start-after continuation-token fetch-owner",
            buckets.list_objects,
        ),
        ("", f"{_LISTING} max-keys marker", buckets.list_objects),
    ],
    "HEAD bucket": [("", "", buckets.head)],
    "PUT bucket": [("", "", buckets.create)],
    "POST bucket": [("delete", "", objects.delete_many)],
    "DELETE bucket": [("", "", buckets.delete)],
    "GET key": [
        ("uploadId", "max-parts part-number-marker", multipart.list_parts),
        ("tagging", "", objects.get_tags),
        ("", _READING, objects.get),
    ],
    "HEAD key": [("", _READING, objects.get)],
    "PUT key": [
        ("uploadId", "partNumber", multipart.put_part),
        ("tagging", "", objects.set_tags),
        ("", "", objects.put),
    ],
    "POST key": [("uploads", "", multipart.create), ("uploadId", "", multipart.complete)],
    "DELETE key": [
        ("uploadId", "", multipart.abort),
        ("tagging", "", objects.set_tags),
        ("", "", objects.delete),
    ],
}
_SIGNING = {"AWSAccessKeyId", "Expires", "Signature", "content-md5", "content-type", "x-id", EXPIRY}
# To ignore one of these headers would be to claim a protection or a condition that is not there.
_UNKEPT_PROMISE = re.compile(
    "x-amz-(.*encryption-customer-|grant-|if-match-|object-lock-|rename-|write-offset-).*"
)


def answer(store: FakeStore, request: wire.Request, path: str) -> Reply:
    """Do what a request asks of `bucket/key`, or raise a `Refusal` or the store's own error."""
    # A signed URL may carry headers as parameters.
    moved = {k.lower(): v for k, v in request.query.items() if k.lower().startswith("x-amz-")}
    if not all(value.isascii() and value.isprintable() for value in moved.values()):
        raise Refusal("InvalidArgument", "A header that is given as a parameter must be ASCII")
    call = Call(store, request._replace(headers=moved | request.headers), path)
    operation = _operation(call)
    _check_expiry(call)
    if path:
        _check_names(call)
        if operation is not buckets.create:
            call.check_bucket()
    checksums.check_body(request.headers, request.body)
    while True:
        with contextlib.suppress(ReplacedMeanwhile):
            return operation(call)


def _operation(call: Call) -> Callable[[Call], Reply]:
    if promises := [*filter(_UNKEPT_PROMISE.fullmatch, call.headers)]:
        raise not_implemented(f"the header {promises[0]}")
    if call.headers.get("x-amz-bucket-object-lock-enabled", "").lower() == "true":
        raise not_implemented("locks on objects")
    asked = {name for name in call.query.keys() - _SIGNING if not name.lower().startswith("x-amz-")}
    if call.query.get("versionId") == "null":
        asked.remove("versionId")
    target = (
        f"{call.request.method} {'key' if call.key else 'bucket' if call.bucket else 'service'}"
    )
    for selector, others, operation in _ROUTES.get(target, ()):
        if (not selector or selector in asked) and asked <= {selector, *others.split()}:
            return operation
    raise not_implemented(" with ".join(filter(None, [target, ", ".join(sorted(asked))])))


def _check_names(call: Call) -> None:
    code = "InvalidBucketName"
    try:
        call.store.bucket_named(call.bucket)
        code = "KeyTooLongError" if len(call.key.encode()) > call.rules.max_bytes else "InvalidURI"
        call.rules.check(call.key)
    except InvalidArgumentError as error:
        raise Refusal(code, error.message) from None


def _check_expiry(call: Call) -> None:
    if EXPIRY in call.query:
        has_expired = call.store.now() > wire.number(call.query[EXPIRY], EXPIRY)
    elif (deadline := _signed_deadline(call.query)) is not None:
        # The signer read either the real clock or a simulated one, and surely the nearer.
        clocks = call.store.now() / 1e9, time.time()
        has_expired = min(clocks, key=lambda now: abs(now - deadline)) > deadline
    else:
        return
    if has_expired:
        raise Refusal("AccessDenied", "Request has expired")


def _signed_deadline(query: Mapping[str, str]) -> int | None:
    if "X-Amz-Expires" not in query:
        return wire.number(query["Expires"], "Expires") if "Expires" in query else None
    lifetime = wire.number(query["X-Amz-Expires"], "X-Amz-Expires")
    date = re.fullmatch(r"(?a)(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)(\d\d)Z", query.get("X-Amz-Date", ""))
    with contextlib.suppress(ValueError):
        if date:
            return calendar.timegm(tuple(map(int, date.groups()))) + lifetime
    raise Refusal("AuthorizationQueryParametersError", "X-Amz-Date is not a date")
