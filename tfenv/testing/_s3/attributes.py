"""An object's attributes, between S3's headers and the form that the store keeps."""

from __future__ import annotations

import urllib.parse
from collections.abc import Mapping
from typing import NamedTuple

from tfenv.errors import InvalidArgumentError
from tfenv.fs._objects.metadata import metadata_as_headers, metadata_from_headers
from tfenv.fs._objects.store import NO_ATTRIBUTES, Attributes, Object
from tfenv.fs._schemes import MetadataRules
from tfenv.fs._write_options import HEADERS, is_token_key
from tfenv.testing._s3.checksums import Checksum
from tfenv.testing._s3.replies import Refusal

_METADATA = "x-amz-meta-"
# These are kept and given back, and change nothing else. A copy takes them from its own request.
PLACEMENT = (
    "x-amz-server-side-encryption",
    "x-amz-server-side-encryption-aws-kms-key-id",
    "x-amz-storage-class",
    "x-amz-website-redirect-location",
)
_MOST_TAGS = 10

Tags = tuple[tuple[str, str], ...]


class Arrival(NamedTuple):
    """How the content with this version was uploaded. An append keeps extras, but outdates this."""

    version: str
    checksum: Checksum | None = None
    part_sizes: tuple[int, ...] = ()


def from_headers(headers: Mapping[str, str], rules: MetadataRules) -> Attributes:
    given = {k.removeprefix(_METADATA): v for k, v in headers.items() if k.startswith(_METADATA)}
    try:
        metadata = rules.checked(metadata_from_headers(given), {})
    except InvalidArgumentError as error:
        code = "MetadataTooLarge" if "at most" in error.message else "InvalidArgument"
        raise Refusal(code, error.message) from None
    others = ["expires", *PLACEMENT, *(_METADATA + key for key in given if is_token_key(key))]
    extras = {
        "headers": {name: headers[name] for name in others if name in headers},
        "tags": checked_tags(urllib.parse.parse_qsl(headers.get("x-amz-tagging", ""), True)),
    }
    standard = {name: value for name in HEADERS if (value := headers.get(name.lower()))}
    return Attributes(headers.get("content-type") or None, metadata, standard, extras)


def as_headers(found: Object) -> dict[str, str]:
    kept = found.attributes or NO_ATTRIBUTES
    headers = {"Content-Type": kept.content_type or "binary/octet-stream", **kept.headers}
    headers |= {_METADATA + key: value for key, value in metadata_as_headers(kept.metadata).items()}
    headers |= kept.extras.get("headers", {})
    if headers.get("x-amz-storage-class") == "STANDARD":
        del headers["x-amz-storage-class"]
    if tags := tags_of(found):
        headers["x-amz-tagging-count"] = str(len(tags))
    return headers


def with_extras(attributes: Attributes | None, **extras: object) -> Attributes:
    attributes = attributes or NO_ATTRIBUTES
    return attributes._replace(extras={**attributes.extras, **extras})


def tags_of(found: Object) -> Tags:
    return tuple((found.attributes or NO_ATTRIBUTES).extras.get("tags", ()))


def arrival_of(found: Object, version: str) -> Arrival:
    arrival: Arrival | None = (found.attributes or NO_ATTRIBUTES).extras.get("arrival")
    return arrival if arrival and arrival.version == version else Arrival(version)


def checked_tags(tags: list[tuple[str, str]]) -> Tags:
    if len(tags) > _MOST_TAGS:
        raise Refusal("BadRequest", f"An object may have {_MOST_TAGS} tags")
    if len(dict(tags)) < len(tags) or not all(0 < len(k) <= 128 and len(v) <= 256 for k, v in tags):
        reason = "Tags have distinct keys of 1 to 128 characters, and values of at most 256"
        raise Refusal("InvalidTag", reason)
    return tuple(tags)
