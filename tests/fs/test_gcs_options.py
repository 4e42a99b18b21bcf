"""Each option of gcsfs is honoured or refused, and tokens are fetched with care."""

import inspect
import logging
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import gcsfs
import pytest
from gcsfs.core import GCSFileSystem
from google.oauth2.credentials import Credentials

from tests.support.gcs import checksum
from tests.support.gcs_rig import CHUNK, LARGE, SMALL, json_reply, rig
from tests.support.proxy import Proxy, Reply
from tfenv import errors
from tfenv.fs._clients.gcs import options

pytestmark = pytest.mark.usefixtures("no_collector_pauses")


@pytest.fixture
def gcs(gcs_endpoint):
    with rig(gcs_endpoint) as made:
        yield made


checksums = pytest.mark.parametrize("consistency", ["md5", "crc32c"])


@pytest.mark.slow
@pytest.mark.parametrize("data", [b"", SMALL, LARGE[: 2 * CHUNK], LARGE], ids=len)
@pytest.mark.parametrize("consistency", ["size", "md5", "crc32c"])
def test_sound_transfers_pass_the_checks(gcs, consistency, data):
    env = gcs.env_with(consistency=consistency)
    env.write_file(gcs.url, data)
    with env.new_appendable_file(gcs.url) as file:
        file.append(b"more")
    whole = data + b"more"
    assert env.read_file(gcs.url) == whole
    with env.new_random_access_file(gcs.url) as file:
        for start, end in [(2, 3), (0, 2), (0, 1), (1, len(whole)), (0, len(whole))]:
            assert file.read(start, end - start) == whole[start:end]


@checksums
@pytest.mark.parametrize(
    ("data", "moment"), [(SMALL, "POST"), (LARGE, "PUT")], ids=["small", "large"]
)
def test_damaged_upload_leaves_the_old_object(gcs, consistency, data, moment):
    gcs.rival.write_file(gcs.url, b"old")
    gcs.proxy.on(moment, "change a byte")
    with pytest.raises(errors.DataLossError, match="not stored"):
        gcs.env_with(consistency=consistency).write_file(gcs.url, data)
    assert gcs.rival.read_file(gcs.url) == b"old"


@pytest.mark.parametrize(
    ("consistency", "wrong"),
    [("size", {"size": "3"}), ("md5", {"md5Hash": "AAAA"}), ("crc32c", {"crc32c": "AAAA"})],
)
def test_server_that_stores_a_damaged_upload(gcs, consistency, wrong):
    gcs.proxy.on("POST", json_reply({"name": "f", "generation": "1", "size": "4", **wrong}))
    with pytest.raises(errors.DataLossError, match="has stored"):
        gcs.env_with(consistency=consistency).write_file(gcs.url, b"data")


def read_as_a_stream(env, url, folder):
    with env.open(url, "rb") as file:
        while file.read(1000):
            pass


def append(env, url, folder):
    with env.new_appendable_file(url) as file:
        file.append(b"more")


READS = {
    "whole": lambda env, url, folder: env.read_file(url),
    "stream": read_as_a_stream,
    "copy": lambda env, url, folder: env.copy_file(url, folder / "f"),
    "append": append,
}


@checksums
@pytest.mark.parametrize("read", READS)
def test_damaged_download(gcs, tmp_path, consistency, read):
    gcs.rival.write_file(gcs.url, SMALL)
    hashes = ",".join(f"{kind}={checksum(kind, SMALL)}" for kind in ("crc32c", "md5"))
    gcs.proxy.on("download", Reply(200, b"?" + SMALL[1:], {"X-Goog-Hash": hashes}))
    with pytest.raises(errors.DataLossError, match=consistency):
        READS[read](gcs.env_with(consistency=consistency), gcs.url, tmp_path)
    assert gcs.rival.read_file(gcs.url) == SMALL
    assert list(tmp_path.iterdir()) == []


def test_download_of_the_wrong_size(gcs):
    gcs.proxy.on("download", Reply(200, b"dat", {"X-Goog-Stored-Content-Length": "4"}))
    with pytest.raises(errors.DataLossError):
        gcs.env_with(consistency="size").read_file(gcs.url)


def test_object_with_no_md5_is_checked_by_its_crc32c(gcs):
    env, headers = (
        gcs.env_with(consistency="md5"),
        {"X-Goog-Hash": f"crc32c={checksum('crc32c', b'data')}"},
    )
    for reply in (Reply(200, b"data", headers), Reply(200, b"date", headers), Reply(200, b"data")):
        gcs.proxy.on("download", reply)
    assert env.read_file(gcs.url) == b"data"
    with pytest.raises(errors.DataLossError):
        env.read_file(gcs.url)
    with pytest.raises(errors.UnimplementedError, match="no checksum"):
        env.read_file(gcs.url)


def test_every_option_of_the_installed_gcsfs_has_been_considered():
    names = inspect.signature(GCSFileSystem.__init__).parameters.keys() - {"self", "kwargs"}
    options.check_names(dict.fromkeys(names, True))


@pytest.mark.parametrize(
    "option",
    [
        {"consistency": "sha1"},
        {"consistancy": "md5"},
        {"block_size": -1},
        {"batch_size": "many"},
        {"requests_timeout": "soon"},
        {"requester_pays": True, "project": ""},
    ],
    ids=str,
)
def test_bad_option_is_refused_by_name(gcs, option):
    with pytest.raises(errors.InvalidArgumentError, match=next(iter(option))):
        gcs.env_with(**option).write_file(gcs.url, b"data")
    assert gcs.proxy.requests == []


def test_option_for_gcsfs_own_buffers_is_named(gcs, caplog):
    gcs.env_with(cache_type="readahead", cache_timeout=5).write_file(gcs.url, b"data")
    (warning,) = caplog.messages
    assert warning.endswith(": cache_type")


@pytest.mark.parametrize(("value", "payer"), [(True, "test"), ("other", "other")])
def test_requester_pays_for_every_request(gcs, value, payer):
    env = gcs.env_with(requester_pays=value)
    env.write_file(gcs.url, LARGE)
    env.read_file(gcs.url)
    env.rename_file(gcs.url, gcs.url + "-new")
    assert {request.count(f"userProject={payer}") for request in gcs.proxy.requests} == {1}


def test_block_size_is_rounded_up_to_what_gcs_takes(gcs):
    gcs.env_with(block_size=CHUNK + 1).write_file(gcs.url, LARGE)
    chunks = [each.length for each in gcs.proxy.received if each.request.startswith("PUT")]
    assert chunks == [2 * CHUNK, len(LARGE) - 2 * CHUNK]


@pytest.mark.slow
@pytest.mark.parametrize(
    "option",
    [
        {"requests_timeout": 0.5},
        {"requests_timeout": aiohttp.ClientTimeout(sock_read=0.5)},
        {"session_kwargs": {"timeout": aiohttp.ClientTimeout(total=0.5)}},
        {"timeout": 0.5},
    ],
    ids=["number", "object", "session", "timeout"],
)
def test_timeouts_end_an_attempt(gcs, option, caplog):
    gcs.rival.write_file(gcs.url, b"data")
    gcs.proxy.on("download", "stay silent")
    with caplog.at_level(logging.INFO, "tfenv"):
        assert gcs.env_with(**option).read_file(gcs.url) == b"data"
    assert "timeout" in caplog.messages[0].lower()


def test_session_kwargs_apply(gcs):
    seen = []

    async def middleware(request, handler):
        seen.append(request.method)
        return await handler(request)

    session = {
        "headers": {"User-Agent": "mine"},
        "middlewares": [middleware],
        "raise_for_status": True,
    }
    assert not gcs.env_with(session_kwargs=session).file_exists(gcs.url)
    assert [each.headers["User-Agent"] for each in gcs.proxy.received] == ["mine"] * 3
    assert seen == ["GET"] * 3


def test_version_aware_never_takes_a_generation_for_part_of_a_name(gcs):
    env = gcs.env_with(version_aware=True)
    env.write_file(f"{gcs.url}#a", b"data")
    gcs.env.write_file(f"{gcs.url}#12", b"data")
    for end in ("#12", "?generation=12"):
        for call in (env.read_file, env.delete_file, lambda url: env.write_file(url, b"")):
            with pytest.raises(errors.InvalidArgumentError, match="version_aware"):
                call(gcs.url + end)
    assert gcs.env.read_file(f"{gcs.url}#12") == env.read_file(f"{gcs.url}#a") == b"data"


def test_missing_private_method_names_the_client(gcs, monkeypatch):
    monkeypatch.delattr(GCSFileSystem, "_set_session")
    with pytest.raises(errors.UnimplementedError, match=f"_set_session.*gcsfs {gcsfs.__version__}"):
        gcs.env.stat(gcs.url)


TOKEN = json_reply({"access_token": "s3cret", "expires_in": 3600})


def credentials(endpoint):
    secrets = {"refresh_token": "s3cret", "client_id": "test", "client_secret": "s3cret"}
    return Credentials(None, token_uri=f"{endpoint}/token", **secrets)


@pytest.fixture
def issuer(gcs):
    with Proxy(gcs.front.endpoint) as server:
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("fault", [503, 502, 429, "cut request"])
def test_token_refresh_is_retried(gcs, issuer, fault, caplog):
    issuer.on("", fault, times=3)  # google-auth by itself gives up after three attempts.
    issuer.on("", TOKEN)
    with caplog.at_level(logging.DEBUG, "tfenv"):
        gcs.env_with(token=credentials(issuer.endpoint)).write_file(gcs.url, b"data")
    assert len(issuer.requests) == 4
    assert {each.headers["Authorization"] for each in gcs.proxy.received} == {"Bearer s3cret"}
    assert sum(line.startswith("token ") for line in caplog.messages) == 4
    assert "s3cret" not in caplog.text


def test_a_refused_token_is_renewed_once(gcs, issuer):
    for token in "abc":
        issuer.on("", json_reply({"access_token": token, "expires_in": 3600}))
    env, refusal = gcs.env_with(token=credentials(issuer.endpoint)), json_reply({}, 401)
    gcs.proxy.on("POST", refusal)
    env.write_file(gcs.url, b"data")
    assert gcs.proxy.received[-1].headers["Authorization"] == "Bearer b"
    assert gcs.rival.read_file(gcs.url) == b"data"
    gcs.proxy.on("", refusal, times=math.inf)
    for each in env, gcs.env_with(token=Credentials("bare")):
        with pytest.raises(errors.UnauthenticatedError, match="401"):
            each.read_file(gcs.url)
    assert len(issuer.requests) == 3


def test_rejected_credentials_fail_at_once(gcs, issuer):
    issuer.on("", json_reply({"error": "invalid_grant"}, 400), times=math.inf)
    with pytest.raises(errors.UnauthenticatedError, match="invalid_grant"):
        gcs.env_with(token=credentials(issuer.endpoint)).read_file(gcs.url)
    assert len(issuer.requests) == 1


@pytest.mark.slow
def test_silent_issuer_is_asked_again(gcs, issuer):
    issuer.on("", "stay silent")
    issuer.on("", TOKEN)
    gcs.rival.write_file(gcs.url, b"data")
    env = gcs.env_with(token=credentials(issuer.endpoint), deadline=6)
    assert env.read_file(gcs.url) == b"data"


def test_one_refresh_serves_all_threads_and_holds_up_no_other_client(gcs, issuer):
    asked, released = threading.Event(), threading.Event()
    issuer.on("", lambda: asked.set() or (TOKEN if released.wait(20) else 400))
    gcs.rival.write_file(gcs.url, b"data")
    env = gcs.env_with(token=credentials(issuer.endpoint))
    with ThreadPoolExecutor(8) as pool:
        reads = pool.map(env.read_file, [gcs.url] * 8)
        assert asked.wait(20)
        assert gcs.rival.read_file(gcs.url) == b"data"
        released.set()
        assert list(reads) == [b"data"] * 8
    assert len(issuer.requests) == 1
