"""The operations on whole objects: get, head, put, copy, delete and tags."""

from __future__ import annotations

import re

from tfenv.errors import OpError
from tfenv.fs._objects.store import NO_ATTRIBUTES, Attributes, Object
from tfenv.fs._write_options import HEADERS
from tfenv.testing._s3 import attributes, checksums, replies, wire
from tfenv.testing._s3.attributes import Arrival
from tfenv.testing._s3.call import Call, ReplacedMeanwhile, precondition_failed
from tfenv.testing._s3.replies import Elements, Refusal, Reply, not_implemented

# With these parameters, a signed URL chooses the headers of its reply.
OVERRIDES = {f"response-{name.lower()}": name for name in (*HEADERS, "Content-Type")}
OVERRIDES["response-expires"] = "expires"
_RANGE = re.compile(r"bytes=([0-9]{0,19})-([0-9]{0,19})")
_MOST_DELETIONS = 1000


def get(call: Call) -> Reply:
    is_head = call.request.method == "HEAD"
    found = call.requests("stat" if is_head else "open").head(call.name)
    headers = {"ETag": call.etag(found), "Last-Modified": replies.http_time(found.mtime_nsec)}
    if not call.is_wanted(found):
        return Reply(304, headers)
    headers |= {"Accept-Ranges": "bytes", **attributes.as_headers(found)}
    for parameter in OVERRIDES.keys() & call.query.keys():
        if not call.query[parameter].isprintable():
            raise Refusal("InvalidArgument", f"{parameter} must be one line of text")
        headers[OVERRIDES[parameter]] = call.query[parameter].encode().decode("latin-1")
    arrival = attributes.arrival_of(found, call.store.version_text(found))
    if "partNumber" in call.query:
        span = _span_of_part(call, arrival.part_sizes or (found.length,))
        if arrival.part_sizes:
            headers["x-amz-mp-parts-count"] = str(len(arrival.part_sizes))
    else:
        span = _span(call.headers.get("range", ""), found.length)
    start, end = span or (0, found.length)
    if span:
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{found.length}"
    elif arrival.checksum and call.headers.get("x-amz-checksum-mode") == "ENABLED":
        headers |= {**arrival.checksum.header(), "x-amz-checksum-type": arrival.checksum.kind}
    headers["Content-Length"] = str(end - start)
    return Reply(206 if span else 200, headers, b"" if is_head else call.read(found, start, end))


def _span(header: str, length: int) -> tuple[int, int] | None:
    """Return the range that is asked for. As on S3, a malformed one means the whole object."""
    if not (found := _RANGE.fullmatch(header)) or not any(found.groups()):
        return None
    first, last = found.groups()
    if first and last and int(last) < int(first):
        return None
    start = int(first) if first else max(length - int(last), 0)
    if start >= length:
        if not first and int(last):  # All that an empty object has is its last bytes.
            return None
        raise Refusal("InvalidRange", f"The range is outside the object's {length} bytes")
    return start, min(int(last) + 1, length) if first and last else length


def _span_of_part(call: Call, sizes: tuple[int, ...]) -> tuple[int, int] | None:
    number = wire.number(call.query["partNumber"], "partNumber")
    if "range" in call.headers:
        raise Refusal("InvalidRequest", "A request may have a range or a part, but not both")
    if not 1 <= number <= len(sizes):
        raise Refusal("InvalidPartNumber", f"The object has no part {number}")
    return (sum(sizes[: number - 1]), sum(sizes[:number])) if sizes[number - 1] else None


def put(call: Call) -> Reply:
    if "x-amz-copy-source" in call.headers:
        return _copy(call)
    given = attributes.from_headers(call.headers, call.rules.metadata)
    checksums.compare(checksum := checksums.stated(call.headers), call.body)
    found = _store(call, call.body, given, checksum)
    return Reply(200, {"ETag": call.etag(found), **(checksum.header() if checksum else {})})


def _store(
    call: Call, data: bytes, given: Attributes, checksum: checksums.Checksum | None
) -> Object:
    version = call.md5(data).hex()
    kept = attributes.with_extras(given, arrival=Arrival(version, checksum))
    if data:
        return call.publish(data, kept, version, "open", "write", "close")
    steps = ["mkdir"] if call.key.endswith("/") else ["open", "close"]
    return call.publish(data, kept, version, *steps)


def _copy(call: Call) -> Reply:
    given = attributes.from_headers(call.headers, call.rules.metadata)
    replaces_metadata, replaces_tags = (_replaces(call, what) for what in ("metadata", "tagging"))
    source, found = call.open_source()
    placement = {name: call.headers[name] for name in attributes.PLACEMENT if name in call.headers}
    if source.name == call.name and not (replaces_metadata or placement):
        raise Refusal("InvalidRequest", "A copy of an object onto itself must change something")
    tags = given.extras["tags"] if replaces_tags else attributes.tags_of(found)
    if not replaces_metadata:
        given = found.attributes or NO_ATTRIBUTES
        old = given.extras.get("headers", {})
        kept = {name: old[name] for name in old if name not in attributes.PLACEMENT}
        given = attributes.with_extras(given, headers=kept | placement)
    data = source.read(found, 0, found.length)
    earlier = attributes.arrival_of(found, call.store.version_text(found)).checksum
    algorithm = call.headers.get("x-amz-checksum-algorithm") or (earlier and earlier.algorithm)
    checksum = checksums.checksum_of(checksums.known(algorithm), data) if algorithm else None
    copy = _store(call, data, attributes.with_extras(given, tags=tags), checksum)
    result = [("ETag", call.etag(copy)), ("LastModified", replies.xml_time(copy.mtime_nsec))]
    return replies.xml("CopyObjectResult", result + ([checksum.element()] if checksum else []))


def _replaces(call: Call, what: str) -> bool:
    if (word := call.headers.get(f"x-amz-{what}-directive", "COPY")) not in ("COPY", "REPLACE"):
        raise Refusal("InvalidArgument", f"The {what} directive must be COPY or REPLACE")
    return word == "REPLACE"


def delete(call: Call) -> Reply:
    condition = call.condition()
    versions = {call.name: condition} if isinstance(condition, Object) else {}
    if call.step("delete", lambda: call.store.delete([call.name], versions)):
        raise precondition_failed()
    return Reply(204)


def delete_many(call: Call) -> Reply:
    checksums.compare(checksums.stated(call.headers), call.body)
    document = wire.parsed_xml(call.body, "Delete")
    entries = [
        {field.tag.rpartition("}")[2]: field.text or "" for field in each}
        for each in document.findall("{*}Object")
    ]
    if not 0 < len(entries) <= _MOST_DELETIONS or not all(each.get("Key") for each in entries):
        raise Refusal("MalformedXML", f"A deletion names from 1 to {_MOST_DELETIONS} keys")
    for each in entries:
        if each.pop("VersionId", "null") != "null" or each.keys() - {"Key", "ETag"}:
            raise not_implemented("a deletion by version, size or time")
    is_quiet = document.findtext("{*}Quiet", "").lower() == "true"
    results: list[tuple[str, Elements]] = []
    for each in entries:
        if refusal := _refusal_to_delete(call, each):
            results.append(("Error", [("Key", each["Key"]), *refusal.elements()]))
        elif not is_quiet:
            results.append(("Deleted", [("Key", each["Key"])]))
    return replies.xml("DeleteResult", results)


def _refusal_to_delete(call: Call, entry: dict[str, str]) -> Refusal | None:
    request = call.request._replace(headers={"if-match": entry["ETag"]} if "ETag" in entry else {})
    try:
        delete(Call(call.store, request, f"{call.bucket}/{entry['Key']}"))
    except Refusal as refusal:
        return refusal
    except OpError as error:
        if nearest := replies.refusal_for(error):
            return nearest
        raise
    return None


def get_tags(call: Call) -> Reply:
    tags = attributes.tags_of(call.requests("stat").head(call.name))
    return replies.xml(
        "Tagging", [("TagSet", [("Tag", [("Key", k), ("Value", v)]) for k, v in tags])]
    )


def set_tags(call: Call) -> Reply:
    """Replace an object's tags, or delete them. Its version and its time stay."""
    is_put, pairs = call.request.method == "PUT", []
    if is_put:
        checksums.compare(checksums.stated(call.headers), call.body)
        listed = wire.parsed_xml(call.body, "Tagging").findall("{*}TagSet/{*}Tag")
        pairs = [(each.findtext("{*}Key", ""), each.findtext("{*}Value", "")) for each in listed]
    tags, found = attributes.checked_tags(pairs), call.store.head(call.name)
    changed = found._replace(attributes=attributes.with_extras(found.attributes, tags=tags))
    if not call.step("write", lambda: call.store.relabel(changed)):
        raise ReplacedMeanwhile
    return Reply(200 if is_put else 204)
