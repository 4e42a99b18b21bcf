"""Blobs as `Object`s: reading their headers and listings, and writing their attributes."""

from __future__ import annotations

from collections.abc import Mapping
from urllib.parse import unquote
from xml.etree import ElementTree

from tfenv.errors import InternalError, UnavailableError
from tfenv.fs._clients.client import nanos_of_date
from tfenv.fs._clients.cloud import metadata_as_headers, metadata_from_headers, standard_headers
from tfenv.fs._objects.store import Attributes, Condition, Expect, Object, Page, marker

TOKEN_HEADER = "x-ms-meta-tfenv_write"
# In `Attributes.extras`, this has an empty value if there are tags that have yet to be fetched.
TAGS_HEADER = "x-ms-tags"
# This is there too, likewise empty, for an append blob or a page blob.
OTHER_KIND = "x-ms-blob-type"
# This is there as `container/scope`, since only a copy within the container keeps the scope.
_SCOPE = "x-ms-encryption-scope"
_METADATA_PREFIX = "x-ms-meta-"
_DIRECTORY_KEYS = ("hdi_isfolder", "is_directory")
_HEADER_OF_ELEMENT = {
    "accesstier": "x-ms-access-tier",
    "accesstierinferred": "x-ms-access-tier-inferred",
    "encryptionscope": _SCOPE,
    "resourcetype": "x-ms-resource-type",
    "tagcount": "x-ms-tag-count",
}


def describe(name: str, headers: Mapping[str, str]) -> Object:
    """Read the headers of a HEAD, or of a GET of all of a blob."""
    metadata = {
        header[len(_METADATA_PREFIX) :]: value
        for header, value in headers.items()
        if header.lower().startswith(_METADATA_PREFIX)
    }
    return _described(name, headers, metadata)


def _described(name: str, headers: Mapping[str, str], metadata: dict[str, str]) -> Object:
    length = int(headers.get("content-length") or 0)
    flags = {key: metadata.pop(key) for key in list(metadata) if key.lower() in _DIRECTORY_KEYS}
    kept: dict[str, str] = {}
    is_flagged = "true" in map(str.lower, flags.values())
    # A blob with content stays a file, whatever it claims, so that the content is never hidden.
    if (is_flagged or headers.get("x-ms-resource-type") == "directory") and not length:
        name = name.removesuffix("/") + "/"
    elif not is_flagged:
        kept |= {_METADATA_PREFIX + key: value for key, value in flags.items()}
    tier = headers.get("x-ms-access-tier", "")
    if tier in ("Hot", "Cool", "Cold") and headers.get("x-ms-access-tier-inferred") != "true":
        kept["x-ms-access-tier"] = tier
    if headers.get("x-ms-tag-count", "0") != "0":
        kept[TAGS_HEADER] = ""
    if headers.get(OTHER_KIND, "BlockBlob") != "BlockBlob":
        kept[OTHER_KIND] = ""
    if scope := headers.get(_SCOPE):
        kept[_SCOPE] = f"{name.partition('/')[0]}/{scope}"
    attributes = Attributes(
        headers.get("content-type") or None,
        metadata_from_headers(metadata),
        standard_headers(headers),
        kept,
    )
    modified = nanos_of_date(headers.get("last-modified")) or 0
    return Object(name, length, modified, etag_in(headers), attributes)


def etag_in(headers: Mapping[str, str]) -> str:
    """Spell an ETag with its quotes, which a listing leaves out."""
    return '"{}"'.format(headers.get("etag", "").strip('"'))


def parsed(xml: bytes, kind: str) -> ElementTree.Element:
    try:
        root = ElementTree.fromstring(xml)
    except ElementTree.ParseError:
        raise UnavailableError("The server's reply could not be parsed") from None
    if root.tag != kind:
        raise InternalError(f"The server sent {root.tag[:50]!r} in place of {kind!r}")
    return root


def read_page(bucket: str, xml: bytes) -> Page:
    """Read a listing, in which a directory may show both as a blob and as a prefix."""
    root, objects = parsed(xml, "EnumerationResults"), dict[str, Object]()
    for item in root.iterfind("Blobs/*"):
        key = item.findtext("Name", "")
        if item.find("Name[@Encoded='true']") is not None:  # XML cannot carry every character.
            key = unquote(key)
        if item.tag == "BlobPrefix":
            objects.setdefault(f"{bucket}/{key}", marker(f"{bucket}/{key}"))
            continue
        properties = {each.tag.lower(): each.text or "" for each in item.iterfind("Properties/*")}
        headers = {_HEADER_OF_ELEMENT.get(tag, tag): text for tag, text in properties.items()}
        metadata = {each.tag: each.text or "" for each in item.iterfind("Metadata/*")}
        metadata.pop("x-ms-invalid-name", None)
        found = _described(f"{bucket}/{key}", headers, metadata)
        objects[found.name] = found
    return Page(list(objects.values()), root.findtext("NextMarker") or None)


def headers_for(attributes: Attributes) -> dict[str, str]:
    """Return the headers that give a new blob these attributes."""
    content_type, metadata, standard, extras = attributes
    headers = {**extras, _SCOPE: "", "x-ms-blob-content-type": content_type}
    headers |= {f"x-ms-blob-{name.lower()}": value for name, value in standard.items()}
    return {name: value for name, value in headers.items() if value} | {
        _METADATA_PREFIX + key: value for key, value in metadata_as_headers(metadata).items()
    }


def scope_headers(attributes: Attributes | None, name: str) -> dict[str, str]:
    """Return what each write of the blob `name` must send, to keep its encryption scope."""
    bucket, _, scope = (attributes.extras.get(_SCOPE, "") if attributes else "").partition("/")
    return {_SCOPE: scope} if bucket == name.partition("/")[0] else {}


def condition_headers(condition: Condition) -> dict[str, str]:
    if isinstance(condition, Object):
        return {"If-Match": str(condition.version)}
    return {"If-None-Match": "*"} if condition is Expect.NOTHING else {}
