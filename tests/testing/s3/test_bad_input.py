"""Requests that are broken, too large or meant for another host, sent to the test's own fake."""

import contextlib
import random
import re
import socket

import pytest

from tfenv.testing._s3 import endpoint, wire

CHUNKED = "Transfer-Encoding: chunked"
STREAMED = "x-amz-content-sha256: STREAMING-UNSIGNED-PAYLOAD-TRAILER"
TRAILED = [STREAMED, "x-amz-decoded-content-length: 3", "x-amz-trailer: x-amz-checksum-crc32"]
AWS_CHUNKS = b"3\r\nnew\r\n0\r\nx-amz-checksum-crc32:a+NERQ==\r\n\r\n"
DELETION = b"<Delete><Object><Key>a</Key></Object></Delete>"


def request(line, *headers, body=b"", host="HOST"):
    if not any(each.startswith(("Content-Length", "Transfer")) for each in headers):
        headers += (f"Content-Length: {len(body)}",)
    return "\r\n".join([f"{line} HTTP/1.1", f"Host: {host}", *headers, "", ""]).encode() + body


def in_chunks(data):
    return b"%x\r\n%b\r\n0\r\n\r\n" % (len(data), data)


@pytest.fixture
def send(fake_env):
    fake_env.write_file("s3://bucket/a", b"old")
    with fake_env.serve_s3() as server:
        host = server.endpoint_url.removeprefix("http://")

        def send(data, *, ends=True):
            with socket.create_connection(("127.0.0.1", int(host.split(":")[1])), 20) as sock:
                sock.sendall(data.replace(b"HOST", host.encode()))
                with contextlib.suppress(OSError):
                    sock.shutdown(socket.SHUT_WR) if ends else None
                return sock.makefile("rb").read()

        yield send


BROKEN = [
    ("AccessDenied", request("PUT /bucket/a", host="example.test")),
    ("AccessDenied", request("PUT /bucket/a", host="HOST.example.test")),
    ("AccessDenied", b"PUT /bucket/a HTTP/1.0\r\n\r\n"),
    ("BadRequest", b"\x16\x03\x01 this is not HTTP\r\n\r\n"),
    ("BadRequest", request("PUT /bucket/a", "no colon")),
    ("InvalidURI", request("PUT /bucket/%ff")),
    ("KeyTooLongError", request("PUT /bucket/" + "k" * 1025)),
    ("MetadataTooLarge", request("PUT /bucket/a", "x-amz-meta-k: " + "v" * 3000)),
    ("RequestHeaderSectionTooLarge", request("PUT /bucket/a", "x: " + "v" * wire.MOST_HEAD_BYTES)),
    ("RequestHeaderSectionTooLarge", request("PUT /bucket/a", *["x: " + "v" * 999] * 70)),
    ("InvalidArgument", request("PUT /bucket/a", "Content-Length: -1")),
    ("InvalidArgument", request("PUT /bucket/a", "Content-Length: 1", "Content-Length: 2")),
    ("InvalidArgument", request("GET /bucket/a?response-content-type=a%0d%0aSet-Cookie:b")),
    ("EntityTooLarge", request("PUT /bucket/a", f"Content-Length: {wire.MOST_BODY_BYTES + 1}")),
    ("EntityTooLarge", request("PUT /bucket/a", CHUNKED, body=b"ffffffffff\r\n")),
    ("IncompleteBody", request("PUT /bucket/a", "Content-Length: 9", body=b"new")),
    ("IncompleteBody", request("PUT /bucket/a", "Content-Length: 3000000", body=bytes(2 << 20))),
    ("IncompleteBody", request("PUT /bucket/a", CHUNKED, body=b"3\r\nnew\r\n")),
    ("IncompleteBody", request("PUT /bucket/a", CHUNKED, body=b"2\r\nnew\r\n0\r\n\r\n")),
    ("IncompleteBody", request("PUT /bucket/a", *TRAILED, body=b"2\r\nne\r\n0\r\n\r\n")),
    ("MalformedTrailerError", request("PUT /bucket/a", *TRAILED, body=in_chunks(b"new"))),
    ("BadDigest", request("PUT /bucket/a", *TRAILED, body=AWS_CHUNKS.replace(b"new", b"nex"))),
    ("BadDigest", request("PUT /bucket/a", "Content-MD5: " + "A" * 22 + "==", body=b"new")),
    ("XAmzContentSHA256Mismatch", request("PUT /bucket/a", "x-amz-content-sha256: " + "0" * 64)),
    ("MalformedXML", request("POST /bucket?delete", body=DELETION[:-3])),
    ("MalformedXML", request("POST /bucket?delete", body=b"<!DOCTYPE Delete []>" + DELETION)),
    ("MalformedXML", request("POST /bucket?delete", body=b"<Delete>" * 9999 + b"</Delete>" * 9999)),
    (
        "MaxMessageLengthExceeded",
        request("POST /bucket?delete", body=DELETION + b" " * wire.MOST_XML_BYTES),
    ),
]


@pytest.mark.parametrize(("code", "data"), BROKEN, ids=[code for code, _ in BROKEN])
def test_a_bad_request_gets_its_error_and_harms_nothing(send, fake_env, code, data):
    assert f"<Code>{code}</Code>".encode() in send(data)
    assert fake_env.get_children("s3://bucket") == ["a"]
    assert send(request("GET /bucket/a")).endswith(b"\r\n\r\nold")


def test_a_request_that_stops_is_timed_out(send, monkeypatch):
    monkeypatch.setattr(endpoint, "SILENCE_SECONDS", 0.05)
    assert b"RequestTimeout" in send(request("PUT /bucket/a", "Content-Length: 9"), ends=False)


WRITES = [
    request("PUT /bucket/a", "Expect: 100-continue", body=b"new"),
    request("PUT /bucket/a", *TRAILED, body=AWS_CHUNKS),
    request("PUT /bucket/a", *TRAILED, CHUNKED, body=in_chunks(AWS_CHUNKS)),
    request("POST /bucket?delete", body=DELETION),
]
OTHERS = [
    request("GET /bucket?list-type=2&max-keys=2&delimiter=/&continuation-token=61&prefix=a"),
    request("GET /bucket/a?X-Amz-Date=20300101T000000Z&X-Amz-Expires=9", "Range: bytes=1-2"),
    request("HEAD /bucket/a?partNumber=1", "If-Modified-Since: Thu, 01 Jan 1970 00:00:00 GMT"),
    request("PUT /bucket/b", "x-amz-copy-source: bucket/a", "x-amz-meta-k: =?UTF-8?B?w6k=?="),
    request("PUT /bucket/b", "x-amz-tagging: k=v&l=%C3%A9", "If-None-Match: *"),
    request(
        "PUT /bucket/a?tagging", body=b"<Tagging><TagSet><Tag><Key>k</Key></Tag></TagSet></Tagging>"
    ),
    request("POST /bucket/a?uploads", "x-amz-checksum-algorithm: CRC32C"),
    request("GET /bucket?uploads&max-uploads=1&key-marker=a"),
    request(
        "POST /bucket/a?uploadId=1", body=b"<CompleteMultipartUpload></CompleteMultipartUpload>"
    ),
]


@pytest.mark.parametrize("whole", WRITES, ids=["plain", "aws-chunked", "both", "xml"])
def test_a_request_that_is_cut_anywhere_changes_nothing(send, fake_env, whole):
    for length in range(1, len(whole)):
        assert b"HTTP/1.1 4" in send(whole[:length])
        assert fake_env.read_file("s3://bucket/a") == b"old"
    assert b"HTTP/1.1 200" in send(whole)
    assert (
        not fake_env.file_exists("s3://bucket/a") or fake_env.read_file("s3://bucket/a") == b"new"
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_shuffled_requests_get_an_answer_and_no_internal_error(send, seed):
    rng = random.Random(seed)
    pool = [re.findall(rb"\w+|\W", each) for each in WRITES + OTHERS]
    for _ in range(600):
        pieces = [*rng.choice(pool)]
        for _ in range(rng.randint(1, 3)):
            here, there = rng.randrange(len(pieces)), rng.randrange(len(pieces))
            other = rng.choice([rng.choice(rng.choice(pool)), b"9" * 30, b"%00", rng.randbytes(1)])
            if rng.random() < 0.3:
                pieces[here], pieces[there] = pieces[there], pieces[here]
            else:
                pieces[here] = other
        reply = send(data := b"".join(pieces))
        assert reply.startswith(b"HTTP/1.1 ") and b"HTTP/1.1 500" not in reply, data
