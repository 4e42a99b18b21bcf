"""Uploads in parts. The store sees nothing of one until it is complete."""

from __future__ import annotations

import dataclasses
import itertools
import re
import weakref
from typing import NamedTuple
from xml.etree.ElementTree import Element

from tfenv.fs._objects.store import Attributes
from tfenv.testing._disk.store import FakeStore
from tfenv.testing._s3 import attributes, buckets, checksums, replies, wire
from tfenv.testing._s3.attributes import Arrival
from tfenv.testing._s3.call import Call
from tfenv.testing._s3.checksums import Checksum
from tfenv.testing._s3.replies import Elements, Refusal, Reply

_MOST_PARTS = 10_000
_LEAST_PART_BYTES = 5 << 20


class _Part(NamedTuple):
    data: bytes
    digest: bytes
    checksum: Checksum | None
    nanos: int

    def elements(self) -> Elements:
        yield "ETag", f'"{self.digest.hex()}"'
        yield "LastModified", replies.xml_time(self.nanos)
        if self.checksum:
            yield self.checksum.element()


@dataclasses.dataclass
class _Upload:
    name: str
    attributes: Attributes
    nanos: int
    algorithm: str
    is_checked_whole: bool
    parts: dict[int, _Part] = dataclasses.field(default_factory=dict)
    result: Arrival | None = None  # This is kept for a client that never heard it.


_uploads = weakref.WeakKeyDictionary[FakeStore, dict[str, _Upload]]()
_serials = itertools.count(1)


def _uploads_of(call: Call) -> dict[str, _Upload]:
    return _uploads.setdefault(call.store, {})


def _upload(call: Call, *, may_be_complete: bool = False) -> _Upload:
    upload = _uploads_of(call).get(call.query["uploadId"])
    if not upload or upload.name != call.name or (upload.result and not may_be_complete):
        raise Refusal("NoSuchUpload", "The upload was completed or aborted, or never begun")
    return upload


def _address(call: Call) -> Elements:
    return [("Bucket", call.bucket), ("Key", call.key)]


def create(call: Call) -> Reply:
    given = attributes.from_headers(call.headers, call.rules.metadata)
    algorithm = call.headers.get("x-amz-checksum-algorithm", "")
    algorithm = algorithm and checksums.known(algorithm)
    is_whole = algorithm == "crc64nvme" or call.headers.get("x-amz-checksum-type") == "FULL_OBJECT"
    upload = _Upload(call.name, given, call.store.now(), algorithm, is_whole)
    upload_id = f"{next(_serials):016}"
    call.step("open", lambda: _uploads_of(call).setdefault(upload_id, upload))
    return replies.xml("InitiateMultipartUploadResult", [*_address(call), ("UploadId", upload_id)])


def put_part(call: Call) -> Reply:
    number = wire.number(call.query.get("partNumber", ""), "partNumber")
    if not 1 <= number <= _MOST_PARTS:
        raise Refusal("InvalidArgument", f"A part's number is from 1 to {_MOST_PARTS}")
    upload, is_copy = _upload(call), "x-amz-copy-source" in call.headers
    data = _copied(call) if is_copy else call.body
    checksums.compare(checksum := checksums.stated(call.headers), data)
    if upload.algorithm and not checksum:
        checksum = checksums.checksum_of(upload.algorithm, data)
    part = _Part(data, call.md5(data), checksum, call.store.now())
    call.step("write", lambda: upload.parts.update({number: part}))
    if is_copy:
        return replies.xml("CopyPartResult", part.elements())
    return Reply(200, {"ETag": f'"{part.digest.hex()}"', **(checksum.header() if checksum else {})})


def _copied(call: Call) -> bytes:
    source, found = call.open_source()
    if (text := call.headers.get("x-amz-copy-source-range")) is None:
        return source.read(found, 0, found.length)
    span = re.fullmatch("bytes=([0-9]{1,19})-([0-9]{1,19})", text)
    if not (span and int(span[1]) <= int(span[2]) < found.length):
        raise Refusal("InvalidArgument", f"The range is not in the source's {found.length} bytes")
    return source.read(found, int(span[1]), int(span[2]) + 1)


def complete(call: Call) -> Reply:
    listed = wire.parsed_xml(call.body, "CompleteMultipartUpload").findall("{*}Part")
    upload = _upload(call, may_be_complete=True)
    if not listed:
        raise Refusal("MalformedXML", "An upload has at least one part")
    if upload.result is None:
        _assemble(call, upload, _chosen_parts(upload, listed))
    assert upload.result
    version, checksum, _ = upload.result
    elements = [*_address(call), ("Location", call.url), ("ETag", f'"{version}"')]
    elements += [checksum.element(), ("ChecksumType", checksum.kind)] if checksum else []
    return replies.xml("CompleteMultipartUploadResult", elements)


def _chosen_parts(upload: _Upload, listed: list[Element]) -> list[_Part]:
    numbers = [wire.number(each.findtext("{*}PartNumber", ""), "PartNumber") for each in listed]
    if numbers != sorted(set(numbers)):
        raise Refusal("InvalidPartOrder", "The parts must be listed in ascending order")
    parts = []
    for number, each in zip(numbers, listed, strict=True):
        part = upload.parts.get(number)
        if not part or each.findtext("{*}ETag", "").strip('"') != part.digest.hex():
            raise Refusal("InvalidPart", f"No part {number} with that ETag was uploaded")
        name, value = part.checksum.element() if part.checksum else ("Checksum", "")
        if each.findtext("{*}" + name, value) != value:
            raise Refusal("InvalidPart", f"Part {number} has another checksum")
        parts.append(part)
    if any(len(part.data) < _LEAST_PART_BYTES for part in parts[:-1]):
        raise Refusal("EntityTooSmall", f"Each part but the last has {_LEAST_PART_BYTES:,} bytes")
    return parts


def _assemble(call: Call, upload: _Upload, parts: list[_Part]) -> None:
    pieces = [part.data for part in parts]
    data, checksum = b"".join(pieces), checksums.stated(call.headers)
    if upload.algorithm and not upload.is_checked_whole:
        wanted, checksum = checksum, checksums.of_parts(upload.algorithm, pieces)
        if wanted and wanted.value not in (checksum.value, checksum.value.partition("-")[0]):
            raise Refusal("BadDigest", "The checksum does not match those of the parts")
    elif checksum:
        checksums.compare(checksum, data)
    elif upload.algorithm:
        checksum = checksums.checksum_of(upload.algorithm, data)
    if call.headers.get("x-amz-mp-object-size", str(len(data))) != str(len(data)):
        raise Refusal("InvalidRequest", "The parts do not add up to the size that was stated")
    version = f"{checksums.md5(b''.join(part.digest for part in parts)).hex()}-{len(parts)}"
    arrival = Arrival(version, checksum, tuple(map(len, pieces)))
    kept = attributes.with_extras(upload.attributes, arrival=arrival)
    whole = call.store.upload(call.name, call.condition(), kept, version)
    whole.write(data)

    def publish() -> None:
        whole.commit()
        upload.result, upload.parts = arrival, {}

    call.step("close", publish)


def abort(call: Call) -> Reply:
    # No fault hits this, as none hits the removal of a failed write's temporary file.
    _upload(call)
    _uploads_of(call).pop(call.query["uploadId"], None)
    return Reply(204)


def list_parts(call: Call) -> Reply:
    parts = call.step("list", _upload(call).parts.copy)
    most = buckets.page_size(call, "max-parts")
    after = wire.number(call.query.get("part-number-marker", "0"), "part-number-marker")
    numbers = sorted(number for number in parts if number > after)
    elements = [
        *_address(call),
        ("UploadId", call.query["uploadId"]),
        ("PartNumberMarker", after),
        ("NextPartNumberMarker", max(numbers[:most], default=0)),
        ("MaxParts", most),
        ("IsTruncated", len(numbers) > most),
        ("StorageClass", "STANDARD"),
    ]
    elements += [
        ("Part", [("PartNumber", n), ("Size", len(parts[n].data)), *parts[n].elements()])
        for n in numbers[:most]
    ]
    return replies.xml("ListPartsResult", elements)


def list_uploads(call: Call) -> Reply:
    query, spelled, most = call.query, buckets.encoder(call), buckets.page_size(call, "max-uploads")
    prefix, delimiter = query.get("prefix", ""), query.get("delimiter", "")
    after = query.get("key-marker", ""), query.get("upload-id-marker") or "~"
    uploads = call.step("list", _uploads_of(call).copy)
    entries = set()  # Each is a key with an upload's id, or a common prefix with none.
    for upload_id, upload in uploads.items():
        if upload.name.startswith(call.name + prefix) and not upload.result:
            key = upload.name.removeprefix(call.name)
            at = key.find(delimiter, len(prefix)) if delimiter else -1
            entries.add((key, upload_id) if at < 0 else (key[: at + len(delimiter)], ""))
    later = sorted(each for each in entries if each > after)
    elements: list[tuple[str, object]] = [
        ("Bucket", call.bucket),
        ("Prefix", spelled(prefix)),
        ("Delimiter", spelled(delimiter) or None),
        ("MaxUploads", most),
        ("EncodingType", query.get("encoding-type")),
        ("IsTruncated", len(later) > most > 0),
    ]
    if len(later) > most > 0:
        key, upload_id = later[most - 1]
        elements += [("NextKeyMarker", spelled(key)), ("NextUploadIdMarker", upload_id)]
    for key, upload_id in later[:most]:
        if upload_id:
            begun = ("Initiated", replies.xml_time(uploads[upload_id].nanos))
            elements += [("Upload", [("Key", spelled(key)), ("UploadId", upload_id), begun])]
    prefixes = [spelled(key) for key, upload_id in later[:most] if not upload_id]
    elements += [("CommonPrefixes", [("Prefix", each)]) for each in prefixes]
    return replies.xml("ListMultipartUploadsResult", elements)
