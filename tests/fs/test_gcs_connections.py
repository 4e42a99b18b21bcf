"""GCS over slow links, few connections and TLS."""

import contextlib
import json
import math
import ssl
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import fsspec.asyn
import gcsfs.core
import pytest
import trustme

from tests.support.gcs_rig import LARGE, json_reply, rig
from tests.support.proxy import Proxy
from tests.support.servers import gcs_options
from tfenv import Env

pytestmark = pytest.mark.usefixtures("no_collector_pauses")


@pytest.fixture
def gcs(gcs_endpoint):
    with rig(gcs_endpoint) as made:
        yield made


@pytest.fixture
def authority(monkeypatch, tmp_path):
    """A certificate authority that every client trusts."""
    made = trustme.CA()
    made.cert_pem.write_to_path(tmp_path / "authority.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
    # aiohttp made its default context when it was imported.
    monkeypatch.setattr(aiohttp.connector, "_SSL_CONTEXT_VERIFIED", ssl.create_default_context())
    return made


@contextlib.contextmanager
def accepting_uploads(emulator, authority=None, verify_mode=ssl.CERT_NONE):
    """Yield a proxy and its endpoint. The server behind it answers at once, and stores nothing."""
    with Proxy(emulator) as server:
        server.on("", json_reply({"name": "f", "generation": "1"}), times=math.inf)
        proxy = Proxy(server.endpoint)
        if authority:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert("127.0.0.1").configure_cert(context)
            authority.configure_trust(context)
            context.verify_mode = verify_mode
            proxy.socket = context.wrap_socket(proxy.socket, server_side=True)
        with proxy:
            yield proxy, proxy.endpoint.replace("http", "https") if authority else proxy.endpoint


@pytest.mark.slow
@pytest.mark.parametrize("tls", [False, True], ids=["http", "https"])
def test_slow_upload_is_not_cut_off(gcs_endpoint, authority, tls):
    with accepting_uploads(gcs_endpoint, tls and authority) as (proxy, endpoint):
        env = Env(storage_options={"gs": gcs_options(endpoint, deadline=4, check_conflicts=False)})
        proxy.on("POST", "crawl", times=math.inf)  # This takes 2.6 s, and 1 s is silence.
        env.write_file("gs://bucket/f", LARGE * 8)
    assert [each.length > len(LARGE) * 8 for each in proxy.received] == [True]


@pytest.mark.skipif(
    not hasattr(gcsfs.core, "_use_client_cert"), reason="this gcsfs has no client certificates"
)
def test_client_certificate_is_presented(gcs_endpoint, authority, monkeypatch, tmp_path):
    own = authority.issue_cert("client.test")
    files = {"cert_path": str(tmp_path / "cert.pem"), "key_path": str(tmp_path / "key.pem")}
    own.cert_chain_pems[0].write_to_path(files["cert_path"])
    own.private_key_pem.write_to_path(files["key_path"])
    (tmp_path / "config.json").write_text(json.dumps({"cert_configs": {"workload": files}}))
    monkeypatch.setenv("GOOGLE_API_CERTIFICATE_CONFIG", str(tmp_path / "config.json"))
    monkeypatch.setenv("GOOGLE_API_USE_CLIENT_CERTIFICATE", "true")
    with accepting_uploads(gcs_endpoint, authority, ssl.CERT_REQUIRED) as (_, endpoint):
        env = Env(storage_options={"gs": gcs_options(endpoint, deadline=8)})
        assert env.file_info("gs://bucket/f").version == "1"


@pytest.mark.slow
def test_waiting_for_a_connection_is_not_silence(gcs):
    async def connector():
        return aiohttp.TCPConnector(limit=1)

    own = fsspec.asyn.sync(fsspec.asyn.get_loop(), connector)
    env = gcs.env_with(deadline=4, session_kwargs={"connector": own})
    gcs.rival.write_file(gcs.url, LARGE)
    gcs.proxy.on("download", "crawl", times=math.inf)  # Each takes 0.35 s, and 1 s is silence.
    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(env.read_file, [gcs.url] * 10)) == [LARGE] * 10
    assert len(gcs.proxy.requests) == 10
