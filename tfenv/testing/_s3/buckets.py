"""The operations on buckets: listing their keys, and making, listing and deleting them."""

from __future__ import annotations

import base64
import functools
import itertools
import urllib.parse
from collections.abc import Callable, Iterator

from tfenv.fs._objects.store import Object, marker
from tfenv.testing._s3 import replies, wire
from tfenv.testing._s3.call import Call
from tfenv.testing._s3.replies import Elements, Refusal, Reply

OWNER = ("Owner", [("ID", "tfenv"), ("DisplayName", "tfenv")])
_MOST_ENTRIES = 1000


def page_size(call: Call, parameter: str) -> int:
    return min(wire.number(call.query.get(parameter, str(_MOST_ENTRIES)), parameter), _MOST_ENTRIES)


def encoder(call: Call) -> Callable[[str], str]:
    """Return what spells a key in a listing."""
    if call.query.get("encoding-type", "url") != "url":
        raise Refusal("InvalidArgument", "The only encoding-type is url")
    return functools.partial(urllib.parse.quote, safe="/") if "encoding-type" in call.query else str


def list_objects(call: Call) -> Reply:
    query, spelled, most = call.query, encoder(call), page_size(call, "max-keys")
    is_second_form = query.get("list-type") == "2"
    prefix, delimiter = query.get("prefix", ""), query.get("delimiter", "")
    after = start = query.get("start-after" if is_second_form else "marker", "")
    if token := query.get("continuation-token"):
        try:
            after = base64.b16decode(token).decode()
        except ValueError:
            raise Refusal("InvalidArgument", "The continuation token is not ours") from None
    listed = Call(call.store, call.request, f"{call.bucket}/{prefix}")
    found = [*itertools.islice(_entries(listed, delimiter, after, most + 1), most + 1)]
    is_truncated = len(found) > most > 0
    del found[most:]
    last = _key(found[-1]) if is_truncated else None
    elements: list[tuple[str, object]] = [
        ("Name", call.bucket),
        ("Prefix", spelled(prefix)),
        ("Delimiter", spelled(delimiter) or None),
        ("MaxKeys", most),
        ("EncodingType", query.get("encoding-type")),
        ("IsTruncated", is_truncated),
    ]
    if is_second_form:
        elements += [
            ("KeyCount", len(found)),
            ("StartAfter", spelled(start) or None),
            ("ContinuationToken", token),
            ("NextContinuationToken", last and base64.b16encode(last.encode()).decode()),
        ]
    else:
        next_marker = spelled(last) if last and delimiter else None
        elements += [("Marker", spelled(start)), ("NextMarker", next_marker)]
    owner = [OWNER] if not is_second_form or query.get("fetch-owner") == "true" else []
    elements += [
        ("Contents", [("Key", spelled(_key(each))), *_description(call, each), *owner])
        for each in found
        if each.version is not None
    ]
    prefixes = [spelled(_key(each)) for each in found if each.version is None]
    elements += [("CommonPrefixes", [("Prefix", each)]) for each in prefixes]
    return replies.xml("ListBucketResult", elements)


def _entries(call: Call, delimiter: str, after: str, limit: int) -> Iterator[Object]:
    """Yield the objects and the common prefixes that start with the call's key, in order."""
    store, last = call.requests("list"), f"{call.bucket}/{after}"
    token: object = max(call.name, last)
    while token is not None:
        page, token = store.page(call.name, recursive=delimiter != "/", limit=limit, token=token)
        for found in page:
            if delimiter and (at := found.name.find(delimiter, len(call.name))) >= 0:
                found = marker(found.name[: at + len(delimiter)])
            if found.name > last:
                last = found.name
                yield found


def _key(found: Object) -> str:
    return found.name.partition("/")[2]


def _description(call: Call, found: Object) -> Elements:
    headers = call.store.attributes_of(found).extras.get("headers", {})
    return [
        ("LastModified", replies.xml_time(found.mtime_nsec)),
        ("ETag", call.etag(found)),
        ("Size", found.length),
        ("StorageClass", headers.get("x-amz-storage-class", "STANDARD")),
    ]


def list_buckets(call: Call) -> Reply:
    """List those that were made or hold something, though every other bucket exists too."""
    in_use = {each.name[:-1]: 0 for each in call.requests("list").listing("", recursive=False)}
    made = {name: at for name, at in call.store.buckets.copy().items() if at is not None}
    prefix, after = call.query.get("prefix", ""), call.query.get("continuation-token", "")
    names = sorted(name for name in in_use | made if name.startswith(prefix) and name > after)
    most = max(page_size(call, "max-buckets"), 1)
    rows = [
        ("Bucket", [("Name", name), ("CreationDate", replies.xml_time(made.get(name, 0)))])
        for name in names[:most]
    ]
    token = names[most - 1] if names[most:] else None
    elements = [OWNER, ("Buckets", rows), ("ContinuationToken", token)]
    return replies.xml("ListAllMyBucketsResult", elements)


def create(call: Call) -> Reply:
    if len(call.bucket) < 3:
        raise Refusal("InvalidBucketName", "A new bucket's name has at least 3 characters")
    settings = wire.parsed_xml(call.body, "CreateBucketConfiguration") if call.body else None
    region = "" if settings is None else settings.findtext("{*}LocationConstraint", "")
    # Only S3's first region lets an owner make a bucket twice.
    if region not in ("", "us-east-1") and call.store.buckets.get(call.bucket) is not None:
        raise Refusal("BucketAlreadyOwnedByYou", "The bucket has been made already")
    call.step("mkdir", lambda: call.store.create_bucket(call.bucket))
    return Reply(200, {"Location": f"/{call.bucket}"})


def delete(call: Call) -> Reply:
    if not call.step("delete", lambda: call.store.delete_bucket(call.bucket)):
        raise Refusal("BucketNotEmpty", "The bucket still has objects")
    return Reply(204)


def head(call: Call) -> Reply:
    return call.step("stat", lambda: Reply(200, {"x-amz-bucket-region": "us-east-1"}))


def location(call: Call) -> Reply:
    return replies.xml("LocationConstraint", [])


def versioning(call: Call) -> Reply:
    return replies.xml("VersioningConfiguration", [])
