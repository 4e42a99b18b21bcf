"""Small requests skip botocore's client, and must be the very requests that it would send.

Where a test names AWS, no socket is opened: a recorder stands in for aiohttp, below both ways.
"""

import datetime
import logging
import random
import ssl
import types
from urllib.parse import urlsplit

import aiobotocore.session
import aiohttp
import pytest
from aiobotocore.client import AioBaseClient

from tests.support.proxy import Proxy, Reply
from tests.support.servers import s3_options, unique_name
from tfenv import Env, errors
from tfenv.fs._clients.s3 import direct
from tfenv.fs._clients.s3.calls import sender
from tfenv.testing import FakeClock

pytestmark = pytest.mark.slow
# botocore adds these after it has signed, to count its own retries, which tfenv turns off.
OF_THE_CLIENT_ALONE = ("amz-sdk-invocation-id", "amz-sdk-request")
LISTING = b"<ListBucketResult></ListBucketResult>"


class Wire:
    """Answers every request. `region` is where the buckets are, if that matters."""

    def __init__(self):
        self.sent, self.region = [], None

    async def request(self, method, url, *, headers, data, chunked, allow_redirects=False, **_):
        body = getattr(data, "_value", data) or b""
        body = b"".join([each async for each in body]) if hasattr(body, "__aiter__") else body
        headers = {name.lower(): value for name, value in headers.items()}
        is_direct = OF_THE_CLIENT_ALONE[0] not in headers
        headers = {name: headers[name] for name in headers.keys() - OF_THE_CLIENT_ALONE}
        address, _, query = str(url).partition("?")
        seen = (method, address, sorted(query.split("&")), headers, bytes(body))
        self.sent.append((is_direct, (*seen, chunked, allow_redirects)))
        status, reply, content = 200, {"etag": '"1"'}, LISTING * ("list-type" in query)
        if self.region and f"/{self.region}/" not in headers["authorization"]:
            status, reply, content = 301, {"x-amz-bucket-region": self.region}, b""

        async def read():
            return content

        raw = [(name.encode(), value.encode()) for name, value in reply.items()]
        return types.SimpleNamespace(
            url=url, status=status, headers=reply, raw_headers=raw, read=read
        )

    def were_direct(self):
        sent, self.sent = self.sent, []
        return [is_direct for is_direct, _ in sent]


@pytest.fixture
def wire(monkeypatch):
    wire, now = Wire(), datetime.datetime(2030, 1, 2, 3, 4, 5)
    monkeypatch.setattr(aiohttp.ClientSession, "request", wire.request)
    monkeypatch.setattr("botocore.auth.get_current_datetime", lambda: now)
    return wire


def env_with(**options):
    options = {"key": "key", "secret": "secret", "check_conflicts": False, **options}
    return Env(storage_options={"s3": options})


def random_options(chance):
    def some(**choices):
        return {
            name: chance.choice(each) for name, each in choices.items() if chance.random() < 0.4
        }

    endpoints = ["http://127.0.0.1:9", "https://s3.example:443", "https://[::1]:9/below/k"]
    options = some(endpoint_url=endpoints, token=["a/token+="], requester_pays=[True])
    regions = ["us-east-1", "eu-central-1", "af-south-1", "cn-north-1", "us-gov-west-1", "auto"]
    options["client_kwargs"] = {"region_name": chance.choice(regions)}
    options["anon"], options["use_ssl"] = chance.random() < 0.15, chance.random() < 0.7
    options["config_kwargs"] = some(
        request_checksum_calculation=["when_required"],
        response_checksum_validation=["when_required"],
        signature_version=["s3v4"],
        user_agent_extra=["job/1"],
        use_dualstack_endpoint=["endpoint_url" not in options],
    )
    options["config_kwargs"]["s3"] = some(
        addressing_style=["path", "virtual", "auto"], payload_signing_enabled=[True, False]
    )
    customer_key = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32}
    kms = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": "alias/a", "BucketKeyEnabled": True}
    options["s3_additional_kwargs"] = chance.choice([{}, customer_key, kms]) | some(
        ChecksumAlgorithm=["SHA256", "SHA1", "CRC32"],
        ACL=["private"],
        Tagging=["a=b%20c"],
        ContentType=["text/usual"],
        ContentEncoding=["br"],
        Metadata=[{"team": "ml", "a": "usual"}],
        ExpectedBucketOwner=["123456789012"],
    )
    return options


def random_request(chance, bucket):
    def text():
        letters = [*"ak/ +%&=?#~.*'\\:é日\n\x7f", "😀", "../", "//", "%2F"]
        return "".join(chance.choices(letters, k=chance.randint(1, 8)))

    method = chance.choice(direct.METHODS)
    optional = {
        "get_object": {"Range": "bytes=1-5", "IfMatch": '"abc"'},
        "delete_object": {"IfMatch": "abc"},
        "list_objects_v2": {"Delimiter": "/", "MaxKeys": 7, "ContinuationToken": text()},
        "put_object": {
            "IfNoneMatch": "*",
            "ContentType": "text/plain;  charset=utf-8",
            "ContentEncoding": "gzip",
            "CacheControl": "a, b",
            "ContentDisposition": 'attachment; filename="a b"',
            "ContentLanguage": "en",
            "Metadata": {"a": "=?UTF-8?B?w6k=?=", "Empty": ""},
        },
    }.get(method, {})
    arguments = {name: value for name, value in optional.items() if chance.random() < 0.5}
    arguments |= {"Prefix": text()[1:]} if method == "list_objects_v2" else {"Key": text()}
    if method == "put_object":
        arguments["Body"] = memoryview(chance.randbytes(chance.choice([0, 1, 70_000])))
    return sender(method, Bucket=bucket, **arguments)


@pytest.mark.parametrize("seed", range(30))
def test_both_ways_send_the_same_signed_request(wire, seed, monkeypatch):
    chance = random.Random(seed)
    if seed % 5 == 0:
        monkeypatch.setenv("AWS_LAMBDA_FUNCTION_NAME", "f")
    requests = env_with(**random_options(chance)).get_file_system("s3").store.requests
    for bucket in ("bucket", "with.dots", "Old_Style"):
        requests.run(sender("head_bucket", Bucket=bucket))
        for number in range(15):
            monkeypatch.setenv("_X_AMZN_TRACE_ID", f"Root={number}")
            requests.run(send := random_request(chance, bucket))
            with monkeypatch.context() as patch:
                patch.setattr(direct, "METHODS", ())
                requests.run(send)
            (is_direct, ours), (is_also_direct, theirs) = wire.sent[-2:]
            assert (is_direct, is_also_direct) == (True, False)
            assert ours == theirs


def test_a_redirect_is_left_to_the_client_and_then_remembered(wire):
    env = env_with(client_kwargs={"region_name": "us-west-2"})
    for region, first_way in [("eu-west-1", []), ("ap-south-1", [True])]:
        wire.region = region
        env.write_file("s3://bucket/f", b"data")
        assert wire.were_direct() == [*first_way, False, False]
        env.write_file("s3://bucket/f", b"data")
        assert region in wire.sent[0][1][1] and wire.were_direct() == [True]


def test_a_link_leads_to_the_buckets_own_region(wire):
    env, wire.region = env_with(client_kwargs={"region_name": "us-east-1"}), "af-south-1"
    links = [env.signed_url("s3://bucket/f") for _ in range(2)]
    assert urlsplit(links[1]).netloc == "bucket.s3.af-south-1.amazonaws.com"
    assert "%2Faf-south-1%2Fs3%2Faws4_request" in links[0] and len(wire.sent) == 2


@pytest.mark.parametrize(
    ("bucket", "options"),
    [
        ("arn:aws:s3:us-east-1:123456789012:accesspoint:mine", {}),
        ("mine-abcdefgh-s3alias", {}),
        (
            "mine--use1-az4--x-s3",
            {"config_kwargs": {"s3": {"disable_s3_express_session_auth": True}}},
        ),
        ("bucket", {"config_kwargs": {"signature_version": "s3"}}),
    ],
    ids=["access-point", "alias", "directory-bucket", "version-2"],
)
def test_unusual_buckets_go_through_the_client(wire, bucket, options, monkeypatch):
    monkeypatch.setenv("AWS_S3_DISABLE_EXPRESS_SESSION_AUTH", "true")
    env = env_with(**options, client_kwargs={"region_name": "us-east-1"})
    for _ in range(3):
        env.write_file(f"s3://{bucket}/f", b"data")
    assert wire.were_direct() == [False] * 3


def test_a_users_hook_sees_every_request(wire):
    session, seen = aiobotocore.session.AioSession(), []
    session.register("before-send.s3.PutObject", lambda request, **_: seen.append(request.url))
    env = env_with(session=session)
    for _ in range(3):
        env.write_file("s3://bucket/f", b"data")
    assert len(seen) == 3


@pytest.mark.parametrize("writes_before", [0, 2])
def test_a_tracer_sees_every_request(wire, monkeypatch, writes_before):
    env, seen, call = env_with(), [], AioBaseClient._make_api_call
    for _ in range(writes_before):
        env.write_file("s3://bucket/f", b"data")
    monkeypatch.setattr(AioBaseClient, "_make_api_call", lambda *a: seen.append(1) or call(*a))
    for _ in range(3):
        env.write_file("s3://bucket/f", b"data")
    assert len(seen) == 3


def test_new_keys_sign_the_next_request(wire):
    from aiobotocore.credentials import AioRefreshableCredentials

    numbers = iter(range(99))

    async def refresh():
        soon = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=1)
        keys = {"access_key": f"key{next(numbers)}", "secret_key": "s", "token": "t"}
        return {**keys, "expiry_time": soon.isoformat()}

    session, past = aiobotocore.session.AioSession(), datetime.datetime.now(datetime.UTC)
    session._credentials = AioRefreshableCredentials("old", "s", "t", past, refresh, "test")
    env = env_with(session=session, key=None, secret=None)
    for _ in range(3):
        env.write_file("s3://bucket/f", b"data")
    keys = {seen[3]["authorization"].partition("/")[0] for _, seen in wire.sent}
    assert len(keys) == 3 and wire.were_direct() == [False, True, True]


def test_odd_replies_mean_what_they_do_to_the_client(moto_endpoint, caplog):
    slow_down = b"<Error><Code>SlowDown</Code><Message>Later</Message></Error>"
    with Proxy(moto_endpoint) as proxy:
        env = Env(clock=FakeClock(), storage_options={"s3": s3_options(proxy.endpoint)})
        env.write_file(url := f"s3://bucket/{unique_name()}/f", b"old")
        for pattern in ("PUT", "list-type"):
            for reply in (Reply(200, slow_down), Reply(200, b"<html"), Reply(503, slow_down)):
                proxy.on(pattern, reply)
        with caplog.at_level(logging.INFO, "tfenv"):
            env.write_file(url, b"new")
        assert (proxy.fired, caplog.text.count("Attempt"), env.read_file(url)) == (6, 6, b"new")
        proxy.on("GET", Reply(200, b"damaged", {"x-amz-checksum-crc32": "AAAAAA=="}))
        with pytest.raises(errors.DataLossError):
            env.read_file(url)
        proxy.on("GET", Reply(403, b"<Error><Code>AccessDenied</Code></Error>"))
        with pytest.raises(errors.PermissionDeniedError, match="AccessDenied"):
            env.read_file(url)


def error_reply(status, code, **headers):
    return Reply(status, f"<Error><Code>{code}</Code></Error>".encode(), headers)


ODD_REPLIES = {
    "empty": Reply(200),
    "no-content": Reply(204),
    "page": Reply(200, b"<html><body>Please log in</body></html>"),
    "not-modified": Reply(304),
    "bare-400": Reply(400),
    "expired": error_reply(400, "ExpiredToken"),
    "timeout": error_reply(400, "RequestTimeout"),
    "skewed": error_reply(403, "RequestTimeTooSkewed"),
    "no-bucket": error_reply(404, "NoSuchBucket"),
    "gateway": Reply(502, b"<html><hr></html>"),
    "later": error_reply(503, "SlowDown", **{"Retry-After": "7"}),
    "bad-header": Reply(200, headers={"a b": "c"}),
    "cut": "cut reply",
    "lost": "lose reply",
}


@pytest.mark.parametrize("reply", ODD_REPLIES.values(), ids=ODD_REPLIES)
def test_both_ways_make_the_same_of_a_reply(moto_endpoint, monkeypatch, reply):
    def outcome(pattern, call, *arguments):
        env.write_file(url, b"data")
        proxy.on(pattern, reply, times=99)
        try:
            result = call(*arguments)
        except errors.OpError as error:
            result = type(error)
        proxy.rules.clear()
        return pattern, result

    def outcomes():
        return [
            outcome("GET", env.read_file, url),
            outcome("HEAD", lambda: env.file_info(url).metadata),
            outcome("PUT", env.write_file, url, b"new"),
            outcome("DELETE", env.delete_file, url),
            outcome("list-type", env.get_children, folder),
        ]

    folder = f"s3://bucket/{unique_name()}"
    with Proxy(moto_endpoint) as proxy:
        once = {"retries": {"total_max_attempts": 1}}
        options = s3_options(proxy.endpoint, check_conflicts=False, config_kwargs=once)
        env, url = Env(clock=FakeClock(), storage_options={"s3": options}), f"{folder}/f"
        ours = outcomes()
        monkeypatch.setattr(direct, "METHODS", ())
        assert ours == outcomes()
        assert proxy.fired >= 10


def test_a_write_is_repeated_if_something_else_has_answered_it(moto_endpoint):
    with Proxy(moto_endpoint) as proxy:
        env = Env(clock=FakeClock(), storage_options={"s3": s3_options(proxy.endpoint)})
        url, data = f"s3://bucket/{unique_name()}", bytes(9 << 20)
        for pattern in ("PUT [^?]*$", "partNumber=2"):
            proxy.on(pattern, ODD_REPLIES["empty"])
        for content in (b"small", data):
            env.write_file(url, content)
            assert env.stat(url).length == len(content)
        assert proxy.fired == 2


PEER = types.SimpleNamespace(host="127.0.0.1", port=9, ssl=True, is_ssl=True)


@pytest.mark.parametrize(
    "failure",
    [
        aiohttp.ClientConnectorSSLError(PEER, ssl.SSLError(1, "wrong version number")),
        aiohttp.ClientConnectorCertificateError(PEER, ssl.SSLCertVerificationError(1, "expired")),
        aiohttp.ClientConnectorDNSError(PEER, OSError(-2, "Name or service not known")),
        aiohttp.ConnectionTimeoutError("Connection timeout"),
        aiohttp.ClientOSError(32, "Broken pipe"),
    ],
    ids=lambda failure: type(failure).__name__,
)
def test_both_ways_make_the_same_of_a_failed_connection(wire, monkeypatch, failure):
    async def fail(*arguments, **options):
        raise failure

    env = env_with(config_kwargs={"retries": {"total_max_attempts": 1}})
    env.write_file("s3://bucket/f", b"data")
    monkeypatch.setattr(aiohttp.ClientSession, "request", fail)
    with pytest.raises(errors.OpError) as ours:
        env.write_file("s3://bucket/f", b"data")
    monkeypatch.setattr(direct, "METHODS", ())
    with pytest.raises(ours.type):
        env.write_file("s3://bucket/f", b"data")


def test_a_proxy_is_never_passed_by(wire):
    env = env_with(config_kwargs={"proxies": {"https": "http://127.0.0.1:9"}})
    for _ in range(3):
        env.write_file("s3://bucket/f", b"data")
    assert wire.were_direct() == [False] * 3
