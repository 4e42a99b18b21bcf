"""What the HTTP backend sends: addresses, redirects, options, and the log of it all."""

import asyncio
import gzip
import logging
import time
import types
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import fsspec
import pytest

from tests.support.proxy import Reply
from tests.support.website import Website, file
from tfenv import Env, errors
from tfenv.fs import RetryingFileSystem
from tfenv.testing import FakeClock

pytestmark = pytest.mark.usefixtures("no_collector_pauses")


@pytest.fixture
def site():
    with Website() as site:
        yield site


ADDRESSES = {
    "/a%2Fb%3D%7e?sig=x%3D%3D&scope=a%2Fb%2b+c": "/a%2Fb%3D%7e?sig=x%3D%3D&scope=a%2Fb%2b+c",
    "/a b/é?q=c d&sig=%3D#part": "/a%20b/%C3%A9?q=c%20d&sig=%3D",
    "/100%/50%25/[1]": "/100%25/50%25/%5B1%5D",
    "/a/../b/./c//d?e=/../f?": "/b/c//d?e=/../f?",
    "?sig=%2F": "/?sig=%2F",
    "//a%3D": "//a%3D",
}


def env_with(**options):
    return Env(storage_options={"http": options})


def redirect(location):
    return Reply(302, b"Moved", {"Location": location})


@pytest.mark.parametrize(("given", "sent"), ADDRESSES.items())
def test_address_is_sent_as_given(site, given, sent):
    site.answer = file(b"data")
    assert Env().read_file(site.url + given) == b"data"
    assert Env().new_random_access_file(site.url + given).read(1, 2) == b"at"
    assert site.paths == [sent] * 3


@pytest.mark.parametrize(("given", "sent"), ADDRESSES.items())
def test_address_of_a_redirect_is_sent_as_given(site, given, sent):
    with Website() as other:
        site.answer, other.answer = redirect(other.url + given), file(b"data")
        assert Env().read_file(f"{site.url}/start") == b"data"
    assert other.paths == [sent]


def test_relative_redirects_keep_their_escapes(site):
    steps = ["/d%2Fe%3D/f?s=%3D", "g h?s=%2F", "?s=%3D", site.url.removeprefix("http:") + "/%3D"]
    site.first, site.answer = [*map(redirect, steps)], file(b"data")
    assert Env().read_file(f"{site.url}/start") == b"data"
    later = ["/d%2Fe%3D/g%20h?s=%2F", "/d%2Fe%3D/g%20h?s=%3D", "/%3D"]
    assert site.paths == ["/start", steps[0], *later]


@pytest.mark.parametrize("where", ["address", "request", "session"])
def test_credentials_stay_with_their_server(site, where):
    header = {"headers": {"Authorization": "Basic bWU6cC93"}}
    options = {"address": {}, "request": header, "session": {"client_kwargs": header}}[where]
    url = site.url.replace("//", "//me:p%2Fw@") if where == "address" else site.url
    with Website() as other:
        site.first = [redirect("/next"), redirect(f"{other.url}/f")]
        other.answer = file(b"data")
        assert env_with(**options).read_file(f"{url}/f") == b"data"
    sent = [headers["Authorization"] for headers in site.headers + other.headers]
    assert sent == ["Basic bWU6cC93", "Basic bWU6cC93", None]


def test_redirect_that_is_not_followed_is_no_file(site):
    site.answer = redirect("/again")
    with pytest.raises(errors.InvalidArgumentError, match="HTTP 302"):
        env_with(allow_redirects=False).read_file(f"{site.url}/f")
    with pytest.raises(errors.OpError, match="TooManyRedirects"):
        env_with(max_redirects=3).read_file(f"{site.url}/f")
    assert len(site.paths) == 4


def test_each_request_is_logged_without_secrets(site, caplog):
    site.first = [Reply(503), redirect("/g h?sig=hunter2")]
    site.answer = file(b"data")
    with caplog.at_level(logging.DEBUG, "tfenv"):
        Env().read_file(site.url.replace("//", "//me:hunter2@") + "/a b?it's=hunter2")
    lines = [record.getMessage() for record in caplog.records if record.levelname == "DEBUG"]
    assert [line.partition(" bytes")[0] for line in lines] == [
        f"GET '{site.url}/a%20b?***': 0",
        f"GET '{site.url}/a%20b?***': 0",
        f"GET '{site.url}/g%20h?***': 4",
    ]
    assert "Attempt 1 failed" in caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize("options", [{}, {"client_kwargs": {"raise_for_status": True}}])
@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_is_heeded(site, status, options):
    clock, env = FakeClock(), env_with(**options)
    env.register_file_system("http", RetryingFileSystem(env.get_file_system("http"), clock=clock))
    site.first, site.answer = [Reply(status, b"", {"Retry-After": "7"})], file(b"data")
    start = clock.monotonic_nanos()
    assert env.read_file(f"{site.url}/f") == b"data"
    assert clock.monotonic_nanos() - start == 7 * 10**9
    site.answer = Reply(status, b"", {"Retry-After": "3600"})
    with pytest.raises(errors.UnavailableError, match=r"retry after 3600 s.*attempts: 1"):
        env.read_file(f"{site.url}/f")
    site.answer = Reply(404)
    assert not env.file_exists(f"{site.url}/f")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limits", "downloads"), [(None, 110), ({"limit": 2}, 3), ({"limit_per_host": 2}, 3)]
)
def test_waiting_for_a_connection_is_not_silence(site, caplog, limits, downloads):
    def crawl():
        # This outlasts the silence that is allowed, which is a quarter of the deadline.
        for _ in range(22):
            yield b"x"
            time.sleep(0.1)

    async def get_client(**options):
        await asyncio.sleep(0.01)
        sessions.append(aiohttp.ClientSession(connector=aiohttp.TCPConnector(**limits), **options))
        return sessions[-1]

    sessions = []
    site.answer = lambda request: Reply(200, crawl())
    env = env_with(deadline=7, **({"get_client": get_client} if limits else {}))
    with caplog.at_level(logging.INFO, "tfenv"), ThreadPoolExecutor(downloads) as pool:
        assert set(pool.map(env.read_file, [f"{site.url}/f"] * downloads)) == {b"x" * 22}
    assert "silent" not in caplog.text
    assert len(sessions) == bool(limits)


def test_headers_and_params_are_sent(site):
    site.answer = file(b"data")
    env_with().read_file(f"{site.url}/f")
    env_with(headers={"accept-encoding": "br"}, params={"k": "v"}).stat(f"{site.url}/f?s=%2F")
    env_with(client_kwargs={"headers": [("Accept-Encoding", "gzip")]}).stat(f"{site.url}/f")
    encodings = [headers.get_all("Accept-Encoding") for headers in site.headers]
    assert (encodings, site.paths[1]) == ([["identity"], ["br"], ["gzip"]], "/f?s=%2F&k=v")


def test_options_for_escapes(site):
    site.first, site.answer = [redirect("/%7E")], file(b"data")
    env = env_with(encoded=True, client_kwargs={"requote_redirect_url": True})
    env.read_file(f"{site.url}/a/../[1]")
    assert site.paths == ["/a/../[1]", "/~"]


@pytest.mark.slow
@pytest.mark.parametrize("in_session", [False, True])
def test_options_of_a_request_or_of_the_session(site, in_session):
    async def sign(request, send):
        request.headers["Signed"] = request.url.raw_path
        return await send(request)

    def env(**options):
        return env_with(**{"client_kwargs": options} if in_session else options)

    url, text = f"{site.url}/f", b"0123456789" * 100
    site.first = [redirect("/%3D")]
    site.answer = file(gzip.compress(text), {"Content-Encoding": "gzip"})
    env(middlewares=[sign]).read_file(url)
    assert [headers["Signed"] for headers in site.headers] == ["/f", "/%3D"]

    decoding = env(auto_decompress=True)
    assert (decoding.read_file(url), decoding.stat(url).length) == (text, 1000)
    assert decoding.new_random_access_file(url).read(995, 3) == b"567"

    site.first = [lambda request: time.sleep(1.5) or Reply(404)]
    assert env(timeout=aiohttp.ClientTimeout(sock_read=0.5)).file_exists(url)


def test_client_that_wraps_a_session(site):
    async def get_client(**options):
        session = aiohttp.ClientSession(**options)
        return types.SimpleNamespace(get=session.get, close=session.close)

    site.answer = file(b"data")
    assert env_with(get_client=get_client).read_file(f"{site.url}/f") == b"data"


def test_missing_part_of_aiohttp_is_named(site):
    async def get_client(**options):
        session = aiohttp.ClientSession(**options)
        del session._middlewares
        return session

    with pytest.raises(errors.UnimplementedError, match=f"aiohttp {aiohttp.__version__} lacks"):
        env_with(get_client=get_client).read_file(f"{site.url}/f")


@pytest.mark.parametrize(
    ("options", "named"),
    [({"headers": {"range": "bytes=0-1"}}, "Range"), ({"typo": 1}, "typo")],
)
def test_option_that_cannot_be_honoured_is_refused(site, options, named):
    with pytest.raises(errors.InvalidArgumentError, match=named):
        env_with(**options).read_file(f"{site.url}/f")
    assert site.paths == []


def test_options_for_fsspecs_buffers_are_named(site, caplog):
    env, site.answer = Env(), file(b"data")
    options = {"block_size": 9, "cache_type": "mmap", "use_listings_cache": True}
    env.register_file_system("http", fsspec.filesystem("http", **options))
    assert env.read_file(f"{site.url}/f") == env.read_file(f"{site.url}/g") == b"data"
    [warning] = caplog.messages
    assert warning.endswith(": block_size, cache_type")


@pytest.mark.parametrize("status", [202, 204])
def test_a_bot_filters_answer_replaces_no_file(site, tmp_path, status):
    site.answer = Reply(status, b"", {"x-amzn-waf-action": "challenge"})
    (tmp_path / "f").write_bytes(b"good")
    env, url = Env(), f"{site.url}/f"
    for call in (env.read_file, env.stat, env.open, lambda url: env.copy_file(url, tmp_path / "f")):
        with pytest.raises(errors.FailedPreconditionError, match=f"HTTP {status} in place of"):
            call(url)
    assert (tmp_path / "f").read_bytes() == b"good"


def test_a_long_header(site):
    site.answer = file(b"data", {"Content-Security-Policy": "x" * 60_000})
    assert Env().read_file(f"{site.url}/f") == b"data"


def test_the_environments_proxy_is_chosen_for_each_address(site, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login me password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for name in ("http_proxy", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with Website() as proxy, Website() as direct:
        monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("//", "//user:word@"))
        proxy.answer, direct.answer, site.answer = file(b"proxy"), file(b"direct"), file(b"site")
        assert Env().read_file(f"{site.url}/f") == b"proxy"
        assert proxy.paths == [f"{site.url}/f"]
        assert "Proxy-Authorization" in proxy.headers[0] and "Authorization" not in proxy.headers[0]
        monkeypatch.setenv("NO_PROXY", direct.url.removeprefix("http://"))
        proxy.first = [Reply(302, b"", {"Location": f"{direct.url}/f"})]
        assert Env().read_file(f"{site.url}/f") == b"direct"
        env = Env(storage_options={"http": {"client_kwargs": {"trust_env": False}}})
        assert env.read_file(f"{site.url}/f") == b"site"
