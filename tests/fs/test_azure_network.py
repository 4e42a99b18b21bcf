"""Azure over a network that is slow, silent or dead."""

import io
import logging
import math
import random
import re
import ssl
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme
from azure.core.credentials import AccessToken
from azure.core.exceptions import ClientAuthenticationError, ServiceRequestError

from tests.support.azurite import ACCOUNT, OnAzurite, azure_options, failure
from tests.support.proxy import Proxy, Reply
from tests.support.servers import free_port
from tfenv import Env, errors
from tfenv.fs import RetryingFileSystem
from tfenv.fs._clients.azure import client
from tfenv.testing import FakeClock

pytestmark = pytest.mark.usefixtures("no_collector_pauses")


def env_at(endpoint, **more):
    return Env(storage_options={"az": azure_options(endpoint, **more)})


def on_fake_time(env):
    clock = FakeClock()
    env.register_file_system("az", RetryingFileSystem(env.get_file_system("az"), clock=clock))
    return clock


def test_dead_server():
    env = env_at(f"http://127.0.0.1:{free_port()}", deadline=1)
    for call in (env.file_exists, env.read_file, lambda url: env.write_file(url, b"")):
        with pytest.raises(errors.UnavailableError, match="attempts"):
            call("az://bucket/f")


def test_token_service_that_is_away_is_asked_again():
    class Credential:
        calls = 0

        def get_token(self, *scopes, **details):
            self.calls += 1
            cause = ServiceRequestError("no route") if self.calls < 3 else None
            raise ClientAuthenticationError("no token") from cause

    options = {"account_name": ACCOUNT, "account_host": f"127.0.0.1:{free_port()}/{ACCOUNT}"}
    env = Env(storage_options={"az": {**options, "credential": (credential := Credential())}})
    with pytest.raises(errors.UnauthenticatedError, match="no token"):
        env.read_file("az://bucket/f")
    assert credential.calls == 3


@pytest.fixture
def secure_proxy(tmp_path, monkeypatch):
    """A server over TLS, as tokens need, which gives only the replies that a test sets."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    proxy = Proxy("http://127.0.0.1:0")
    proxy.socket = context.wrap_socket(proxy.socket, server_side=True)
    with proxy:
        yield proxy


class CountedTokens:
    def __init__(self, seconds=0):
        self.seconds, self.asked = seconds, []

    def get_token(self, *scopes, **details):
        self.asked.append(details.get("tenant_id"))
        time.sleep(self.seconds)
        return AccessToken(str(len(self.asked)), int(time.time()) + 3600)


def with_tokens(proxy, tokens, **more):
    options = {"account_name": ACCOUNT, "account_host": f"127.0.0.1:{proxy.server_port}/{ACCOUNT}"}
    return Env(storage_options={"az": {**options, "credential": tokens, **more}})


def test_a_challenge_is_answered_with_a_new_token(secure_proxy):
    words = "Bearer authorization_uri=https://login.test/ours/oauth2 resource_id=https://s.test"
    challenge = failure(401, "InvalidAuthenticationInfo", **{"WWW-Authenticate": words})
    secure_proxy.on("", challenge)
    secure_proxy.on("", Reply(200, b"data"))
    secure_proxy.on("", challenge, times=math.inf)
    env = with_tokens(secure_proxy, tokens := CountedTokens())
    assert env.read_file("az://bucket/f") == b"data"
    with pytest.raises(errors.UnauthenticatedError, match="InvalidAuthenticationInfo"):
        env.read_file("az://bucket/f")
    assert tokens.asked == [None, "ours", "ours"]
    assert [each.headers["Authorization"][-1] for each in secure_proxy.received] == list("1223")


def test_a_slow_credential_is_waited_for(secure_proxy):
    secure_proxy.on("", Reply(200, b"data"))
    env = with_tokens(secure_proxy, tokens := CountedTokens(seconds=2.2), deadline=8)
    assert (env.read_file("az://bucket/f"), len(tokens.asked)) == (b"data", 1)


class TestNetwork(OnAzurite):
    def test_silent_server(self, proxy, url):
        proxy.on("", "stay silent", times=math.inf)
        with pytest.raises(errors.DeadlineExceededError, match="silent"):
            env_at(proxy.endpoint, deadline=1).read_file(url)

    def test_one_layer_of_retries_that_heeds_retry_after(self, env, proxy, url):
        clock = on_fake_time(env)
        start = clock.monotonic_nanos()
        proxy.on("", failure(503, "ServerBusy", **{"Retry-After": "12"}), times=math.inf)
        with pytest.raises(errors.UnavailableError, match=r"ServerBusy.*attempts: 3"):
            env.read_file(url)
        assert (len(proxy.requests), clock.monotonic_nanos() - start) == (3, 24 * 10**9)

    def test_slow_transfers_over_tls_are_not_cut_off(self, endpoint, url, tmp_path, monkeypatch):
        authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(context)
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        proxy, data = Proxy(endpoint), random.Random(0).randbytes(3 << 20)
        proxy.socket = context.wrap_socket(proxy.socket, server_side=True)
        proxy.on("", "crawl", times=math.inf)
        env = env_at(proxy.endpoint.replace("http", "https"), deadline=4, check_conflicts=False)
        with proxy:
            env.write_file(url, data)
            assert env.read_file(url) == data
        assert len(proxy.requests) == 2

    def test_waiting_for_a_connection_is_not_silence(self, proxy, rival, url, monkeypatch):
        monkeypatch.setattr(client, "_CONNECTIONS", 1)
        rival.write_file(url, data := bytes(1 << 20))
        env = env_at(proxy.endpoint, deadline=4)
        env.stat(url)
        proxy.on("GET", "crawl", times=math.inf)
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(env.read_file, [url] * 4)) == [data] * 4
        assert proxy.fired == 4

    def test_cut_replies_are_fetched_again(self, env, proxy, url):
        env.write_file(f"{url}/f", b"0123456789")
        for read, expected in [
            (lambda: env.read_file(f"{url}/f"), b"0123456789"),
            (lambda: env.new_random_access_file(f"{url}/f").read(2, 6), b"234567"),
            (lambda: env.get_children(url), ["f"]),
        ]:
            proxy.on("GET", "cut reply")
            assert read() == expected
        assert proxy.fired == 3

    def test_lines_of_a_text_cost_few_requests(self, env, proxy, rival, url):
        rival.write_file(url, b"a line of text.\n" * (1 << 16))
        counts = []
        for mode in ("r", "rb"):
            proxy.requests.clear()
            with env.open(url, mode) as file:
                assert sum(1 for _ in file) == 1 << 16
            counts.append(len(proxy.requests))
        assert counts[0] <= counts[1] < 10

    def test_one_parquet_column_fetches_little_else(self, env, proxy, container, key, url):
        pyarrow, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))
        chance, content = random.Random(0), io.BytesIO()
        table = pyarrow.table({f"c{n}": [chance.randbytes(300_000)] for n in range(20)})
        parquet.write_table(table, content)
        container.upload_blob(key, content.getvalue())
        with env.open(url, "rb") as file:
            assert parquet.read_table(file, columns=["c7"])["c7"] == table["c7"]
        assert proxy.bytes_served < 2 * content.tell() / 20

    def test_every_request_is_logged(self, env, proxy, url, caplog):
        caplog.set_level(logging.DEBUG, "tfenv")
        proxy.on("PUT", 503)
        env.write_file(url, b"12345")
        env.rename_file(url, url + "2")
        lines = [each.getMessage() for each in caplog.records if each.levelno == logging.DEBUG]
        assert len(lines) == len(proxy.requests)
        assert re.search(rf"PutBlob '{url}': 5 bytes, [\d.]+ ms\n", caplog.text)
        assert "Attempt 1 failed" in caplog.text

    def test_proxy_from_the_environment(self, endpoint, proxy, url, monkeypatch):
        monkeypatch.setenv("http_proxy", proxy.endpoint)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        proxy.on(f"GET {endpoint}/", failure(403, "FromTheProxy"))
        with pytest.raises(errors.PermissionDeniedError, match="FromTheProxy"):
            env_at(endpoint).read_file(url)
