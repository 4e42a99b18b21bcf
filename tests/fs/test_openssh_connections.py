"""SFTP calls mean the same when the connection drops, before them or in the middle."""

import asyncio
import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.openssh import openssh
from tests.support.relay import Relay
from tests.support.wrappers import watching, wrap
from tests.threads.helpers import wait_until
from tfenv import Env, errors
from tfenv.fs._clients.sftp import connection

TAKEN, MISSING = errors.AlreadyExistsError, errors.NotFoundError
REFUSED = {
    "create_dir": (TAKEN, lambda env, url: env.create_dir(f"{url}/d")),
    "create_dir on a file": (TAKEN, lambda env, url: env.create_dir(f"{url}/f")),
    "mode x": (TAKEN, lambda env, url: env.open(f"{url}/f", "x")),
    "atomic mode x": (TAKEN, lambda env, url: env.open(f"{url}/f", "x", atomic=True)),
    "delete_file": (MISSING, lambda env, url: env.delete_file(f"{url}/absent")),
    "delete_dir": (MISSING, lambda env, url: env.delete_dir(f"{url}/absent")),
    "delete_recursively": (MISSING, lambda env, url: env.delete_recursively(f"{url}/absent")),
    "rename": (MISSING, lambda env, url: env.rename_file(f"{url}/absent", f"{url}/f")),
    "rename to a taken name": (
        TAKEN,
        lambda env, url: env.rename_file(f"{url}/f", f"{url}/d", overwrite=False),
    ),
}
# Each change, and the names that it leaves.
ALLOWED = {
    "create_dir": ("def", lambda env, url: env.create_dir(f"{url}/e")),
    "delete_file": ("d", lambda env, url: env.delete_file(f"{url}/f")),
    "delete_dir": ("f", lambda env, url: env.delete_dir(f"{url}/d")),
    "delete_recursively": ("f", lambda env, url: env.delete_recursively(f"{url}/d")),
    "rename": ("dg", lambda env, url: env.rename_file(f"{url}/f", f"{url}/g", overwrite=False)),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with openssh(tmp_path_factory.mktemp("sshd")) as server:
        yield server


@pytest.fixture
def relay(server):
    with Relay(server.options["port"]) as relay:
        yield relay


@pytest.fixture
def url(tmp_path):
    (tmp_path / "d").mkdir()
    (tmp_path / "f").write_bytes(b"old")
    return f"sftp://{tmp_path}"


@pytest.fixture
def env(server, relay, url):
    env = Env(storage_options={"sftp": {**server.options, "port": relay.port}})
    env.stat(url)
    return env


def names(folder):
    return "".join(sorted(os.listdir(folder)))


@pytest.mark.parametrize("drop", [Relay.hang_up, Relay.forget])
@pytest.mark.parametrize("case", REFUSED)
def test_idle_drop_hides_no_error(env, url, relay, tmp_path, drop, case):
    error, change = REFUSED[case]
    drop(relay)
    with pytest.raises(error):
        change(env, url)
    assert (len(relay.links), names(tmp_path)) == (2, "df")


@pytest.mark.parametrize("case", ALLOWED)
def test_idle_drop_stops_no_change(env, url, relay, tmp_path, case):
    expected, change = ALLOWED[case]
    relay.forget()
    change(env, url)
    assert (len(relay.links), names(tmp_path)) == (2, expected)


@pytest.mark.parametrize("case", ALLOWED)
def test_lost_reply_is_settled(env, url, relay, tmp_path, case):
    expected, change = ALLOWED[case]
    relay.lose_reply_once(lambda: names(tmp_path) == expected)
    change(env, url)
    assert (relay.lost_replies, names(tmp_path)) == (1, expected)


def test_lost_refusal_is_still_a_refusal(env, url, relay):
    replies = iter([False, True])  # The first reply is to the look before the change.
    relay.lose_reply_once(lambda: next(replies))
    with pytest.raises(errors.NotFoundError):
        env.delete_file(f"{url}/absent")
    assert relay.lost_replies == 1


def test_lost_reply_to_an_exclusive_open_is_not_called_a_rival(env, url, relay, tmp_path):
    relay.lose_reply_once((tmp_path / "new").exists)
    with pytest.raises(errors.AbortedError, match="unknown"):
        env.open(f"{url}/new", "x")


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_lost_reply_leaves_no_sibling(env, url, relay, tmp_path, is_wrapped):
    if is_wrapped:
        wrap(env, "sftp", watching)
    relay.lose_reply_once(lambda: ".tfenv-" in names(tmp_path))
    env.write_file(f"{url}/f", b"new", atomic=True)
    assert (relay.lost_replies, names(tmp_path), (tmp_path / "f").read_bytes()) == (1, "df", b"new")


def test_a_drop_during_a_large_write_is_an_error_and_no_noise(env, url, relay, caplog):
    with pytest.raises(errors.UnavailableError), env.open(f"{url}/f", "wb") as file:
        relay.forget()
        file.write(bytes(12 << 20))
    assert [record for record in caplog.records if record.name == "asyncio"] == []


def test_listing_goes_on_over_a_new_connection(env, url, relay, tmp_path):
    (tmp_path / "d/g").touch()
    files = env.list_files(url)
    assert next(files).path == f"{url}/f"
    relay.forget()
    assert [info.path for info in files] == [f"{url}/d/g"]


def test_a_dead_connection_is_replaced_though_each_call_on_it_is_cancelled(
    server, relay, url, monkeypatch
):
    async def stat_impatiently():
        for _ in range(100):
            with contextlib.suppress(TimeoutError):
                return await asyncio.wait_for(env.aio.stat(f"{url}/f"), 0.5)
        return None

    monkeypatch.setattr(connection, "_KEEPALIVE_SECONDS", 0.2)
    env = Env(storage_options={"sftp": {**server.options, "port": relay.port}})
    env.stat(url)
    relay.links[0].is_dead = True
    assert asyncio.run(stat_impatiently()).length == 3


def test_threads_do_not_take_turns(env, url, relay):
    (session,) = env.get_file_system("sftp")._inner._sessions.values()
    relay.links[0].is_dead = True  # No request gets a reply, so any that is sent did not wait.
    with ThreadPoolExecutor(8) as pool:
        lengths = pool.map(lambda _: env.stat(f"{url}/f").length, range(8))
        wait_until(lambda: len(session.get().link.sftp._handler._requests) == 8)
        relay.hang_up()
        assert list(lengths) == [3] * 8
    assert len(relay.links) == 2


def test_server_that_ends_idle_sessions(tmp_path_factory, url):
    with openssh(tmp_path_factory.mktemp("sshd"), "ChannelTimeout session:*=1s") as server:
        env = Env(storage_options={"sftp": server.options})
        env.stat(url)
        for _ in range(200):
            if server.log_count("Close session"):
                break
            time.sleep(0.1)
        with pytest.raises(errors.AlreadyExistsError):
            env.create_dir(f"{url}/d")
        assert server.log_count("Accepted publickey") == 2
