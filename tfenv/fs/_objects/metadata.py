"""An object's metadata as it travels in the headers of a request."""

import base64
import contextlib
import email.header
from collections.abc import Mapping
from email.errors import HeaderParseError

from tfenv.fs._write_options import is_token_key


def metadata_as_headers(metadata: Mapping[str, str]) -> dict[str, str]:
    """Encode, as RFC 2047 does, each value that a header could not carry unchanged."""

    def encoded(value: str) -> str:
        is_plain = value.isascii() and value.isprintable() and "=?" not in value
        if is_plain and value == " ".join(value.split()):
            return value
        return f"=?UTF-8?B?{base64.b64encode(value.encode()).decode()}?="

    return {key: encoded(value) for key, value in metadata.items()}


def metadata_from_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Undo `metadata_as_headers`, or the same work of AWS, and leave out tfenv's own key."""

    def decoded(value: str) -> str:
        if value.startswith("=?") and value.endswith("?="):
            with contextlib.suppress(HeaderParseError, LookupError, ValueError):
                return str(email.header.make_header(email.header.decode_header(value)))
        return value

    return {key: decoded(value) for key, value in headers.items() if not is_token_key(key)}
