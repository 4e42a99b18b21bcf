"""The options that a library gives the view are honoured or refused, and never dropped."""

import pickle

import fsspec
import pytest

from tests.support.proxy import Proxy, Reply
from tests.support.servers import gcs_options, s3_options, unique_name
from tests.support.wrappers import watching, wrap
from tfenv import Env, errors, use_env
from tfenv.testing import FakeEnv

pandas = pytest.importorskip("pandas")
ENCRYPTED = {"ServerSideEncryption": "aws:kms"}


@pytest.fixture
def usual(moto_endpoint):
    with Proxy(moto_endpoint) as proxy:
        yield proxy


@pytest.fixture
def staging(moto_endpoint):
    with Proxy(moto_endpoint) as proxy:
        yield proxy


@pytest.fixture
def url():
    return f"s3://bucket/{unique_name()}.csv"


def save(url, **options):
    pandas.DataFrame({"a": [1]}).to_csv(url, index=False, storage_options=options)


def puts(proxy):
    return [each for each in proxy.received if each.request.startswith("PUT")]


@pytest.mark.slow
@pytest.mark.parametrize("key", ["s3", "s3://bucket"])
def test_a_librarys_endpoint_and_encryption_are_honoured(usual, staging, url, key):
    with use_env(Env(storage_options={key: s3_options(usual.endpoint)}), fsspec=True):
        save(url, endpoint_url=staging.endpoint, s3_additional_kwargs=ENCRYPTED)
        elsewhere = fsspec.filesystem("s3", client_kwargs={"endpoint_url": staging.endpoint})
        plain = fsspec.filesystem("s3")
        assert elsewhere != plain
        rebuilt = type(plain)(**plain.storage_options, endpoint_url=staging.endpoint)
        assert rebuilt.exists(url)
    assert pickle.loads(pickle.dumps(elsewhere)).cat(url) == b"a\n1\n"
    assert usual.requests == []
    assert [each.headers["x-amz-server-side-encryption"] for each in puts(staging)] == ["aws:kms"]


@pytest.mark.slow
def test_fsspecs_configuration_does_not_outrank_the_env(usual, staging, url, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": staging.endpoint})
    with use_env(Env(storage_options={"s3": s3_options(usual.endpoint)}), fsspec=True):
        save(url)
        assert (len(puts(usual)), len(puts(staging))) == (1, 0)
        save(url, endpoint_url=staging.endpoint)
        assert (len(puts(usual)), len(puts(staging))) == (1, 1)


@pytest.mark.slow
def test_no_option_leads_round_a_wrapper(usual, staging, url):
    options = {"s3": s3_options(staging.endpoint), "s3://bucket": {"endpoint_url": usual.endpoint}}
    with use_env(Env(storage_options=options), fsspec=True) as env:
        earlier = fsspec.filesystem("s3", endpoint_url=staging.endpoint)
        seen = wrap(env, "s3", watching).seen
        with pytest.raises(errors.InvalidArgumentError, match="'endpoint_url', 'secret'") as raised:
            save(url, endpoint_url=staging.endpoint, secret="hunter2")
        with pytest.raises(errors.InvalidArgumentError, match="endpoint_url"):
            earlier.pipe(url, b"")
        assert "hunter2" not in str(raised.value) and not seen["open_write"]
        save(url, **s3_options(usual.endpoint), anon=False, default_block_size=1 << 23)
        usual.on("GET", 403, times=9)
        with pytest.raises(PermissionError):
            pandas.read_csv(url)
    assert (seen["open_write"], staging.requests) == ([url], [])


CALLS = {
    "open": lambda fs, url, file, **more: fs.open(url + "2", "wb", **more).close(),
    "pipe": lambda fs, url, file, **more: fs.pipe(url + "2", b"", **more),
    "touch": lambda fs, url, file, **more: fs.touch(url + "2", **more),
    "put": lambda fs, url, file, **more: fs.put(file, url + "2", **more),
    "copy": lambda fs, url, file, **more: fs.copy(url, url + "2", **more),
    "cp_file": lambda fs, url, file, **more: fs.cp_file(url, url + "2", **more),
    "mv": lambda fs, url, file, **more: fs.mv(url, url + "2", **more),
}


@pytest.mark.slow
def test_the_encryption_of_one_call_is_refused_unless_the_env_has_it(usual, url):
    env = Env(storage_options={"s3": s3_options(usual.endpoint)})
    env.write_file(url, b"data")
    usual.requests.clear()
    for call in CALLS.values():
        for option, value in [*ENCRYPTED.items(), ("acl", "private"), ("overwrite", False)]:
            with pytest.raises(errors.InvalidArgumentError, match=option):
                call(env.as_fsspec("s3"), url, __file__, **{option: value})
    assert usual.requests == []
    env = Env(storage_options={"s3": s3_options(usual.endpoint, s3_additional_kwargs=ENCRYPTED)})
    env.as_fsspec("s3").open(url, "wb", **ENCRYPTED).close()
    assert puts(usual)[-1].headers["x-amz-server-side-encryption"] == "aws:kms"


@pytest.mark.slow
def test_pandas_second_try_does_not_hide_a_refusal_on_gcs(usual):
    usual.on("GET", 403, times=9)
    env = Env(storage_options={"gs": gcs_options(usual.endpoint)})
    with use_env(env, fsspec=True), pytest.raises(errors.PermissionDeniedError, match="403"):
        pandas.read_csv("gs://bucket/f.csv")


@pytest.mark.slow
def test_a_web_servers_headers_are_honoured_or_refused(usual):
    usual.on("GET", Reply(200, b"data"))
    with use_env(Env(), fsspec=True):
        fs = fsspec.filesystem("http", headers={"Authorization": "Bearer x"})
        assert fs.cat_file(f"{usual.endpoint}/f") == b"data"
        with pytest.raises(errors.InvalidArgumentError, match="headers"):
            fs.open(f"{usual.endpoint}/f", headers={"Authorization": "Bearer y"})
    assert [each.headers["Authorization"] for each in usual.received] == ["Bearer x"]


@pytest.mark.parametrize("call", CALLS)
def test_a_fake_accepts_them_all(url, call):
    with use_env(FakeEnv(), fsspec=True) as env:
        save(url, endpoint_url="http://127.0.0.1:1", key="k")
        CALLS[call](env.as_fsspec("s3"), url, __file__, **ENCRYPTED)
    assert env.file_exists(url + "2")


@pytest.mark.parametrize("call", ["open", "pipe", "put"])
@pytest.mark.parametrize(
    "given",
    [
        {"headers": {"cache-control": "no-store"}},
        {"CacheControl": "no-store"},
        {"fixed_key_metadata": {"cache_control": "no-store"}},
    ],
)
def test_headers_by_each_clients_names(fake_env, url, call, given):
    fs = fake_env.as_fsspec("s3")
    CALLS[call](fs, url, __file__, **given)
    assert fs.info(url + "2")["headers"] == {"Cache-Control": "no-store"}
