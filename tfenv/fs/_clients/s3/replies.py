"""What S3's replies and errors mean."""

from __future__ import annotations

import email.utils
import functools
from collections.abc import Mapping
from datetime import datetime
from typing import Any
from urllib.parse import unquote_plus
from xml.etree import ElementTree

import aiohttp
from botocore import exceptions as boto

from tfenv import errors
from tfenv.clock import NANOS_PER_SECOND
from tfenv.errors import OpError
from tfenv.fs._clients.client import from_status, nanos_of_date
from tfenv.fs._clients.cloud import metadata_from_headers, standard_headers
from tfenv.fs._clients.requests import translate_aiohttp
from tfenv.fs._objects.store import Attributes, Object, Page, marker

# These codes mean something other than the HTTP status that comes with them.
_STATUS_OF_CODE = {
    "BadDigest": 503,
    "ConditionalRequestConflict": 503,
    "EntityTooLarge": 413,
    "ExpiredToken": 401,
    "IncompleteBody": 503,
    "InternalError": 500,
    "InvalidToken": 401,
    "NoSuchUpload": 409,
    "NotImplemented": 501,
    "OperationAborted": 503,
    "PreconditionFailed": 412,
    "RequestTimeout": 408,
    "ServiceUnavailable": 503,
    "SlowDown": 503,
    "TokenRefreshRequired": 401,
    "XAmzContentSHA256Mismatch": 503,
}
# A copy keeps these headers, by passing each as the argument of this name.
_ARGUMENT_OF_HEADER = {
    "expires": "Expires",
    "x-amz-storage-class": "StorageClass",
    "x-amz-tagging-count": "Tagging",  # This only says that there are tags to fetch.
    "x-amz-website-redirect-location": "WebsiteRedirectLocation",
}
_ENCRYPTION = "x-amz-server-side-encryption"
KEY_ARGUMENTS = {
    _ENCRYPTION: "ServerSideEncryption",
    f"{_ENCRYPTION}-aws-kms-key-id": "SSEKMSKeyId",
}
_ARCHIVE_CLASSES = ("GLACIER", "DEEP_ARCHIVE")
_METADATA_PREFIX = "x-amz-meta-"


def headers_of(reply: Mapping[str, Any]) -> Mapping[str, str]:
    headers: Mapping[str, str] = reply.get("ResponseMetadata", {}).get("HTTPHeaders", {})
    return headers


def raw_metadata(headers: Mapping[str, str]) -> dict[str, str]:
    return {
        name.removeprefix(_METADATA_PREFIX): value
        for name, value in headers.items()
        if name.startswith(_METADATA_PREFIX)
    }


def describe(name: str, headers: Mapping[str, str]) -> Object:
    """Read the headers of a HEAD or a GET."""
    length = headers.get("content-range") or headers.get("content-length", "0")
    kept = {
        ours: headers[theirs] for theirs, ours in _ARGUMENT_OF_HEADER.items() if theirs in headers
    }
    if not email.utils.parsedate_tz(kept.get("Expires")):  # botocore can send only a date.
        kept.pop("Expires", None)
    if kept.get("StorageClass") in _ARCHIVE_CLASSES:  # The copy of a restored object is to be read.
        del kept["StorageClass"]
    if headers.get(_ENCRYPTION, "").startswith("aws:kms"):
        kept |= {
            ours: headers[theirs] for theirs, ours in KEY_ARGUMENTS.items() if theirs in headers
        }
    metadata = metadata_from_headers(raw_metadata(headers))
    return Object(
        name,
        int(length.rpartition("/")[2]),
        nanos_of_date(headers.get("last-modified")) or 0,
        quoted(headers.get("etag", "")),
        Attributes(headers.get("content-type"), metadata, standard_headers(headers), kept),
    )


def quoted(etag: str) -> str:
    """Spell an ETag in one way, since some servers leave out its quotes in some replies."""
    return etag if etag.endswith('"') else f'"{etag}"'


def read_page(bucket: str, xml: bytes) -> Page:
    """Read a listing, some twenty times as fast as botocore does."""
    try:
        root = ElementTree.fromstring(xml)
    except ElementTree.ParseError:
        raise errors.UnavailableError("The server's reply could not be parsed") from None
    space, _, kind = root.tag.rpartition("}")
    if not kind.startswith("List"):
        raise errors.InternalError(f"The server sent {kind[:50]!r} in place of a listing")
    tag = f"{space}}}".__add__ if space else str
    decoded = unquote_plus if root.findtext(tag("EncodingType")) == "url" else str
    key, size, modified, etag = map(tag, ("Key", "Size", "LastModified", "ETag"))
    objects = [
        Object(
            f"{bucket}/{decoded(item.findtext(key, ''))}",
            int(item.findtext(size) or 0),
            _whole_seconds(item.findtext(modified, "")[:19]) * NANOS_PER_SECOND,
            quoted(item.findtext(etag, "")),
        )
        for item in root.findall(tag("Contents"))
    ]
    objects += [
        marker(f"{bucket}/{decoded(item.findtext(tag('Prefix'), ''))}")
        for item in root.findall(tag("CommonPrefixes"))
    ]
    is_truncated = root.findtext(tag("IsTruncated"), "").lower() == "true"
    return Page(objects, root.findtext(tag("NextContinuationToken"), "") if is_truncated else None)


@functools.lru_cache(256)
def _whole_seconds(utc: str) -> int:
    # Fractions are left out, so that a listing agrees with a HEAD.
    return int(datetime.fromisoformat(utc + "Z").timestamp()) if utc else 0


def from_code(detail: Mapping[str, Any], status: int, retry_after: str | None = None) -> OpError:
    code = str(detail.get("Code", ""))
    words = detail.get("Message") or ""
    return from_status(
        _STATUS_OF_CODE.get(code, status),
        words if code.isdigit() else f"{code}: {words}",
        retry_after=retry_after,
    )


def http_status(error: Any) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500))


def classify(error: Exception) -> OpError:
    if isinstance(error, boto.ClientError):
        retry_after = headers_of(error.response).get("retry-after")
        return from_code(error.response.get("Error", {}), http_status(error), retry_after)
    distrust = boto.SSLError | aiohttp.ClientSSLError
    if isinstance(error, boto.NoCredentialsError | boto.PartialCredentialsError | distrust):
        return errors.UnauthenticatedError(str(error))
    if isinstance(error, boto.ConnectionError | boto.HTTPClientError | boto.IncompleteReadError):
        return errors.UnavailableError(str(error))
    if isinstance(error, boto.FlexibleChecksumError):
        return errors.DataLossError(str(error))
    if isinstance(error, boto.ParamValidationError | boto.ProfileNotFound):
        return errors.InvalidArgumentError(" ".join(str(error).split()))
    if type(error).__name__ == "ResponseParserError":  # The reply was cut short.
        return errors.UnavailableError("The server's reply could not be parsed")
    return translate_aiohttp(error)
