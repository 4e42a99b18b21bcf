"""The JSON in which GCS describes objects, both ways.

Copies, renames and appends keep the type, the metadata, the standard headers, `customTime` and the
storage class, and within a bucket the KMS key. In a copy to another bucket, the classes `REGIONAL`
and `MULTI_REGIONAL` become `STANDARD`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any, cast

from tfenv.clock import signed_nanos
from tfenv.errors import InternalError
from tfenv.fs._clients.gcs.checksums import FIELD_OF_CHECKSUM, ReadCheck
from tfenv.fs._objects.store import Attributes, Object, Page, marker
from tfenv.fs._write_options import HEADERS, is_token_key

_EPOCH = datetime.fromtimestamp(0, UTC)
_FIELD_OF_HEADER = {name: "c" + name[1:].replace("-", "") for name in HEADERS}
_KEPT = ("customTime", "storageClass")
# Like an encryption key, these storage classes are valid only in some locations.
_LOCAL_CLASSES = ("MULTI_REGIONAL", "REGIONAL")


@dataclasses.dataclass(frozen=True)
class Version:
    """An `Object.version`. Each reader has one of its own, so it carries that reader's check."""

    generation: str
    check: ReadCheck | None = dataclasses.field(default=None, compare=False)

    @staticmethod
    def of(found: Object) -> Version:
        return cast(Version, found.version)

    def __str__(self) -> str:
        return self.generation


@contextlib.contextmanager
def understanding() -> Iterator[None]:
    """Blame the server for a reply that the block cannot read."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        reason = f"The server's reply is not one of GCS's: {type(error).__name__}: {error}"
        raise InternalError(reason) from error


def parsed(content: bytes) -> dict[str, Any]:
    with understanding():
        return dict(json.loads(content).items())


def checksums_in(item: Mapping[str, Any]) -> dict[str, str]:
    return {kind: item[field] for kind, field in FIELD_OF_CHECKSUM.items() if item.get(field)}


def describe(bucket: str, item: Mapping[str, Any], consistency: str) -> Object:
    with understanding():
        length = int(item.get("size") or 0)
        updated = datetime.fromisoformat(item["updated"]) if "updated" in item else _EPOCH
        metadata = {k: v for k, v in (item.get("metadata") or {}).items() if not is_token_key(k)}
        headers = {name: item[key] for name, key in _FIELD_OF_HEADER.items() if item.get(key)}
        extras = {key: item[key] for key in (*_KEPT, "kmsKeyName") if item.get(key)}
        attributes = Attributes(
            item.get("contentType"), metadata, headers, extras | {"bucket": bucket}
        )
        is_checked = consistency != "none"
        check = ReadCheck(consistency, length, checksums_in(item)) if is_checked else None
        version = Version(str(item["generation"]), check)
        name = f"{bucket}/{item['name']}"
        return Object(name, length, signed_nanos(updated - _EPOCH), version, attributes)


def read_page(bucket: str, page: Mapping[str, Any], consistency: str) -> Page:
    with understanding():
        found = [describe(bucket, item, consistency) for item in page.get("items") or ()]
        found += [marker(f"{bucket}/{name}") for name in page.get("prefixes") or ()]
    return Page(sorted(found, key=lambda each: each.name), page.get("nextPageToken") or None)


def resource_for(name: str, attributes: Attributes) -> tuple[dict[str, Any], str | None]:
    """Describe an object that is to be written, and name the key that is to encrypt it."""
    content_type, metadata, headers, extras = attributes
    resource = {key: extras[key] for key in _KEPT if key in extras}
    resource |= {_FIELD_OF_HEADER[name]: value for name, value in headers.items()}
    resource["contentType"] = content_type or "application/octet-stream"
    if metadata:
        resource["metadata"] = dict(metadata)
    if extras.get("bucket") == name.partition("/")[0]:
        # A description names one version of a key, and a request must name the key itself.
        return resource, extras.get("kmsKeyName", "").partition("/cryptoKeyVersions/")[0] or None
    if resource.get("storageClass") in _LOCAL_CLASSES:
        resource["storageClass"] = "STANDARD"
    return resource, None
