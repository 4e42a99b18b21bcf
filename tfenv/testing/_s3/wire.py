"""Reading a request from a connection: HTTP/1.1, and S3's own chunks inside it."""

from __future__ import annotations

import hashlib
import io
import queue
import re
import urllib.parse
from collections.abc import Callable
from typing import IO, NamedTuple
from xml.etree import ElementTree

from tfenv.testing import _endpoint_threads
from tfenv.testing._s3.replies import Refusal, not_implemented

MOST_HEAD_BYTES = 64 << 10
MOST_BODY_BYTES = 1 << 30
MOST_XML_BYTES = 8 << 20
_PIECE_BYTES = 1 << 20

_WORD = r"[-\w!#$%&'*+.^`|~]+"
_REQUEST_LINE = re.compile(rf"(?a)({_WORD}) (/[!-~\x80-\xff]*) HTTP/1\.([01])")
_HEADER = re.compile(rf"(?a)({_WORD}):([\t -~\x80-\xff]*)")
_CHUNK_SIZE = re.compile(r"([0-9a-fA-F]{1,16})(?:;.*)?")


class Request(NamedTuple):
    """`path` is decoded. `headers` have names in lower case, and include the trailers."""

    method: str
    path: str
    query: dict[str, str]
    headers: dict[str, str]
    body: bytes = b""
    known_md5: bytes = b""


def read_head(stream: IO[bytes]) -> Request:
    if not (start := _REQUEST_LINE.fullmatch(_line(stream))):
        raise Refusal("BadRequest", "The first line is not that of an HTTP/1.1 request for a path")
    headers = _headers(stream)
    if start[3] == "0":
        headers["connection"] = "close"
    path, _, query = start[2].partition("?")
    pairs = (each.replace("+", " ").partition("=") for each in query.split("&") if each)
    return Request(start[1], decoded(path), {decoded(k): decoded(v) for k, _, v in pairs}, headers)


def read_body(stream: io.BufferedReader, head: Request, invite: Callable[[], object]) -> Request:
    """Complete a request. `invite` tells a client that waits for leave to send its body."""
    headers = dict(head.headers)
    coding = headers.get("transfer-encoding", "").lower()
    if coding not in ("", "chunked"):
        raise not_implemented(f"the transfer encoding {coding!r}")
    length = _length(headers, "content-length") or 0
    content_length = _length(headers, "x-amz-decoded-content-length")
    if headers.get("expect", "").lower() == "100-continue":
        invite()
    is_streamed = headers.get("x-amz-content-sha256", "").startswith("STREAMING-")
    if length > _PIECE_BYTES and not (coding or is_streamed):
        body, md5 = _with_md5(stream, length)
        return head._replace(body=body, known_md5=md5)
    body = _chunks(stream, headers) if coding else _exactly(stream, length)
    if is_streamed:
        encodings = [each.strip() for each in headers.get("content-encoding", "").split(",")]
        # The final blank line is added, since some clients leave it out.
        body = _chunks(inner := io.BytesIO(body + b"\r\n"), headers)
        if inner.read(5) not in (b"", b"\r\n", b"\r\n\r\n") or content_length != len(body):
            raise Refusal("IncompleteBody", "The chunks do not have the length that was stated")
        headers["content-encoding"] = ",".join(each for each in encodings if each != "aws-chunked")
    return head._replace(headers=headers, body=body)


def decoded(text: str) -> str:
    try:
        return urllib.parse.unquote_to_bytes(text.encode("latin-1")).decode()
    except UnicodeError:
        raise Refusal("InvalidURI", "The address is not UTF-8") from None


def number(text: str, name: str) -> int:
    if not re.fullmatch("[0-9]{1,19}", text):
        raise Refusal("InvalidArgument", f"{name} must be a whole number, and not {text[:40]!r}")
    return int(text)


def parsed_xml(body: bytes, root: str) -> ElementTree.Element:
    """Parse a document, whose elements are then found as in `findall("{*}Part")`."""
    if len(body) > MOST_XML_BYTES:
        raise Refusal("MaxMessageLengthExceeded", f"XML may have {MOST_XML_BYTES:,} bytes")
    try:
        text = body.decode()
        # A document type could define entities that expand, and UTF-16 could hide one.
        if "<!DOCTYPE" not in text and "\0" not in text:
            found = ElementTree.fromstring(text)
            if found.tag.rpartition("}")[2] == root:
                return found
    except (ElementTree.ParseError, ValueError):
        pass
    raise Refusal("MalformedXML", f"The body is not a well-formed {root} in UTF-8")


def _line(stream: IO[bytes]) -> str:
    line = stream.readline(MOST_HEAD_BYTES)
    if len(line) == MOST_HEAD_BYTES:
        raise _too_long_a_head()
    if not line.endswith(b"\n"):
        raise Refusal("IncompleteBody", "The request ends in the middle of a line")
    return line[:-1].removesuffix(b"\r").decode("latin-1")


def _headers(stream: IO[bytes]) -> dict[str, str]:
    headers: dict[str, str] = {}
    room = MOST_HEAD_BYTES
    while line := _line(stream):
        if (room := room - len(line)) < 0:
            raise _too_long_a_head()
        if not (found := _HEADER.fullmatch(line)):
            raise Refusal("BadRequest", f"{line[:40]!r} is not a header")
        name, value = found[1].lower(), found[2].strip(" \t")
        headers[name] = f"{headers[name]},{value}" if name in headers else value
    return headers


def _too_long_a_head() -> Refusal:
    return Refusal("RequestHeaderSectionTooLarge", f"Headers may have {MOST_HEAD_BYTES:,} bytes")


def _length(headers: dict[str, str], name: str) -> int | None:
    return _within_limit(number(headers[name], name)) if name in headers else None


def _within_limit(length: int) -> int:
    if length > MOST_BODY_BYTES:
        reason = f"One request to tfenv's fake may carry {MOST_BODY_BYTES:,} bytes; send parts"
        raise Refusal("EntityTooLarge", reason)
    return length


def _exactly(stream: IO[bytes], length: int) -> bytes:
    if len(data := stream.read(length)) < length:
        raise _too_short_a_body()
    return data


def _with_md5(stream: io.BufferedReader, length: int) -> tuple[bytes, bytes]:
    """Read a large body while another thread digests it, which takes longer than the reading."""
    md5, whole = hashlib.md5(usedforsecurity=False), io.BytesIO(bytes(length))
    pieces, done = queue.SimpleQueue[memoryview | None](), queue.SimpleQueue[None]()

    def digest() -> None:
        while (piece := pieces.get()) is not None:
            with piece:  # With no view left, `getvalue` need not copy.
                md5.update(piece)
        done.put(None)

    _endpoint_threads.start(digest)
    try:
        for start in range(0, length, _PIECE_BYTES):
            piece = whole.getbuffer()[start : start + _PIECE_BYTES]
            if stream.readinto(piece) < len(piece):
                raise _too_short_a_body()
            pieces.put(piece)
    finally:
        pieces.put(None)
        done.get()
    return whole.getvalue(), md5.digest()


def _too_short_a_body() -> Refusal:
    return Refusal("IncompleteBody", "The body is shorter than was stated")


def _chunks(stream: IO[bytes], headers: dict[str, str]) -> bytes:
    """Join chunks of either kind, and add to `headers` the checksums that trail them."""
    pieces, total = [], 0
    while True:
        if not (found := _CHUNK_SIZE.fullmatch(_line(stream))):
            raise Refusal("IncompleteBody", "A chunk does not begin with its size")
        if not (size := int(found[1], 16)):
            break
        total = _within_limit(total + size)
        pieces.append(_exactly(stream, size))
        if _line(stream):
            raise Refusal("IncompleteBody", "A chunk is longer than its size")
    headers |= {k: v for k, v in _headers(stream).items() if k.startswith("x-amz-checksum-")}
    return b"".join(pieces)
