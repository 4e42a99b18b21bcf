"""S3 as other vendors serve it, behind a gate that imitates their replies."""

import math

import pytest

from tests.support.proxy import Proxy, Reply
from tests.support.servers import KEY, SECRET, s3_options, unique_name
from tfenv import Env, errors


def refusal(status, code, more="", **headers):
    body = f"<Error><Code>{code}</Code><Message>Some words.</Message>{more}</Error>"
    return Reply(status, body.encode(), headers)


@pytest.fixture
def proxy(moto_endpoint):
    with Proxy(moto_endpoint) as proxy:
        yield proxy


@pytest.fixture
def env(proxy):
    return Env(storage_options={"s3": s3_options(proxy.endpoint)})


@pytest.fixture
def url():
    return f"s3://bucket/{unique_name()}"


def gate(proxy, pattern, judge):
    """Answer each matching request with what `judge` makes of its headers, unless that is None."""
    proxy.on(pattern, lambda: judge(proxy.received[-1].headers), times=math.inf)


def sent(proxy, method):
    return [each.headers for each in proxy.received if each.request.startswith(method)]


def append(env, url, data):
    with env.open(url, "ab") as file:
        file.write(data)


def test_a_repeated_deletion_keeps_its_condition(env, proxy, url):
    env.write_file(url, b"data")
    proxy.on("DELETE", refusal(400, "RequestTimeout"))
    env.rename_file(url, url + "-moved")
    assert ["If-Match" in each for each in sent(proxy, "DELETE")] == [True, True]


def test_a_vague_refusal_does_not_cost_a_deletion_its_condition(env, proxy, url):
    env.write_file(url, b"data")
    proxy.on("DELETE", refusal(400, "InvalidRequest"))
    with pytest.raises(errors.InvalidArgumentError, match="InvalidRequest"):
        env.rename_file(url, url + "-moved")
    assert env.read_file(url) == b"data"


def test_a_repeated_batch_is_sent_as_it_was(env, proxy, url):
    for name in "ab":
        env.write_file(f"{url}/{name}", b"data")
    proxy.on("POST .*delete", refusal(400, "RequestTimeout"))
    env.rename_file(url, url + "-moved")
    first, second = (each["X-Amz-Content-SHA256"] for each in sent(proxy, "POST"))
    assert first == second


def as_ceph(headers):
    """Refuse an ETag in quotes. moto wants them, so they are added to one that has none."""
    if (etag := headers.get("If-Match", "")).startswith('"'):
        return refusal(412, "PreconditionFailed")
    if etag:
        headers.replace_header("If-Match", f'"{etag}"')
    return None


@pytest.mark.parametrize("size", [1, pytest.param(9 << 20, marks=pytest.mark.slow)])
def test_appending_on_a_server_that_refuses_quoted_etags(env, proxy, url, size):
    gate(proxy, "PUT (?!.*partNumber)|POST .*uploadId|DELETE", as_ceph)
    env.write_file(url, b"1")
    append(env, url, bytes(size))
    append(env, url, b"3")
    env.rename_file(url, url + "-moved")
    assert env.read_file(url + "-moved") == b"1" + bytes(size) + b"3"
    conditions = [each for each in proxy.received if "If-Match" in each.headers]
    assert len([each for each in conditions if not each.request.startswith("GET")]) == 4


@pytest.mark.parametrize("has_learnt", [False, True])
def test_a_rival_is_still_noticed_there(env, proxy, moto_endpoint, url, has_learnt):
    gate(proxy, "PUT", as_ceph)
    env.write_file(url, b"1")
    if has_learnt:
        append(env, url, b"2")
    with pytest.raises(errors.AbortedError), env.open(url, "ab") as file:
        file.write(b"ours")
        Env(storage_options={"s3": s3_options(moto_endpoint)}).write_file(url, b"theirs")
    assert env.read_file(url) == b"theirs"


def test_a_server_with_no_conditional_writes_is_named(env, proxy, url):
    def as_backblaze(headers):
        is_conditional = "If-Match" in headers or "If-None-Match" in headers
        return refusal(501, "NotImplemented") if is_conditional else None

    gate(proxy, "PUT|DELETE", as_backblaze)
    env.create_dir(url)
    env.write_file(f"{url}/f", b"old")
    for write in (
        lambda: append(env, f"{url}/f", b"new"),
        lambda: env.open(f"{url}/g", "x").close(),
        lambda: env.write_file(f"{url}/f", b"new", if_version=env.file_info(f"{url}/f").version),
    ):
        with pytest.raises(errors.UnimplementedError, match="no conditional writes"):
            write()
    env.rename_file(f"{url}/f", f"{url}/h")
    assert (env.get_children(url), env.read_file(f"{url}/h")) == (["h"], b"old")


@pytest.mark.parametrize(
    "reply", [(400, "NotImplemented"), (400, "InvalidArgument"), (501, "NotImplemented")], ids=str
)
def test_without_batches_objects_go_one_by_one(env, proxy, url, reply):
    for name in ("a", "b", "d/c"):
        env.write_file(f"{url}/old/{name}", b"data")
    proxy.on("POST .*delete", refusal(*reply), times=math.inf)
    env.rename_file(f"{url}/old", f"{url}/new")
    assert sum("If-Match" in each for each in sent(proxy, "DELETE")) == 3
    assert env.get_children(url) == ["new"]
    env.delete_recursively(url)
    assert not env.file_exists(url)


@pytest.mark.parametrize("size", [5, pytest.param(2 << 20, marks=pytest.mark.slow)])
def test_a_first_write_follows_its_bucket_to_another_region(proxy, url, size):
    moved = refusal(301, "PermanentRedirect", **{"x-amz-bucket-region": "eu-west-1"})
    gate(proxy, "", lambda headers: None if "/eu-west-1/" in headers["Authorization"] else moved)
    env = Env(storage_options={"s3": s3_options(proxy.endpoint, check_conflicts=False)})
    env.write_file(url, b"x" * size)
    assert [each.length for each in proxy.received] == [size, size]
    assert env.read_file(url) == b"x" * size


@pytest.mark.parametrize("call", ["stat", "read_file", "write_file"])
def test_renewed_keys_are_read_again(proxy, url, tmp_path, monkeypatch, call):
    def save(token):
        keys = f"aws_access_key_id={KEY}\naws_secret_access_key={SECRET}\naws_session_token={token}"
        (tmp_path / "credentials").write_text(f"[work]\n{keys}\n")

    save("old")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    options = {"endpoint_url": proxy.endpoint, "profile": "work", "check_conflicts": False}
    env, expired = Env(storage_options={"s3": options}), refusal(400, "ExpiredToken")
    arguments = [url, b"data"] if call == "write_file" else [url]
    env.write_file(url, b"data")
    gate(proxy, "", lambda headers: expired if headers["X-Amz-Security-Token"] == "old" else None)
    with pytest.raises(errors.UnauthenticatedError, match="ExpiredToken"):
        getattr(env, call)(*arguments)
    save("new")
    getattr(env, call)(*arguments)
    assert env.read_file(url) == b"data"
