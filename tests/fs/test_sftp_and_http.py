"""What is particular to SFTP and to HTTP."""

import multiprocessing
import os
import pickle
import stat
import time

import asyncssh
import fsspec
import pytest

from tests.support import servers
from tests.support.proxy import Proxy
from tests.support.relay import Relay
from tfenv import Env, errors


@pytest.fixture
def sftp(sftp_server):
    """An Env, the URL of an empty directory, and that directory on this machine."""
    options, served = sftp_server
    folder = served / servers.unique_name()
    folder.mkdir()
    return Env(storage_options={"sftp": options}), f"sftp:///{folder.name}", folder


def test_host_key_is_checked_unless_told_not_to(sftp_server, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    options = {**sftp_server[0], "known_hosts": None}

    def exists(**more):
        return Env(storage_options={"sftp": {**options, **more}}).file_exists("sftp:///")

    with pytest.raises(errors.UnauthenticatedError, match=r"host key .* is not known"):
        exists()
    assert exists(host_key_policy="auto_add")
    other_key = asyncssh.generate_private_key("ssh-ed25519").export_public_key()
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/known_hosts").write_bytes(b"[127.0.0.1]:%d " % options["port"] + other_key)
    with pytest.raises(errors.UnauthenticatedError, match="does not match"):
        exists()


def test_credentials_in_the_url_stay_out_of_messages(sftp_server):
    options = {key: sftp_server[0][key] for key in ("known_hosts", "allow_agent", "look_for_keys")}
    env, server = Env(storage_options={"sftp": options}), f"127.0.0.1:{sftp_server[0]['port']}"
    url = f"ssh://test:s3cret%2Fword@{server}/{servers.unique_name()}"
    with env.new_writable_file(url) as file, env.open(url) as reader:
        shown = [repr(file), repr(reader)]
    for password, error in [
        ("s3cret%2Fword", errors.NotFoundError),
        ("s3cret-wrong", errors.UnauthenticatedError),
        ("s3cret/word", errors.InvalidArgumentError),
    ]:
        with pytest.raises(error) as raised:
            env.read_file(f"sftp://test:{password}@{server}/absent")
        shown += [str(raised.value), repr(raised.value), raised.value.filename]
    assert [text for text in shown if "s3cret" in text or server not in text] == []


def test_a_password_that_was_given_is_offered(sftp_server, tmp_path):
    (config := tmp_path / "config").write_text(
        "PasswordAuthentication no\nKbdInteractiveAuthentication no\n"
    )
    env = Env(storage_options={"sftp": {**sftp_server[0], "ssh_config": config}})
    assert env.is_directory("sftp://127.0.0.1/")


def test_links_and_permissions(sftp):
    env, url, folder = sftp
    (folder / "keep").mkdir()
    (folder / "keep/f").write_bytes(b"old")
    (folder / "keep/f").chmod(0o660)
    (folder / "d").mkdir()
    (folder / "d/to-dir").symlink_to("../keep")
    env.write_file(f"{url}/d/to-dir/f", b"new", atomic=True)
    assert stat.S_IMODE((folder / "keep/f").stat().st_mode) == 0o660
    assert list(env.walk(f"{url}/d")) == [(f"{url}/d", ["to-dir"], [])]
    with pytest.raises(errors.InvalidArgumentError, match="itself"):
        env.copy_file(f"{url}/keep/f", f"{url}/d/to-dir/f")
    env.delete_recursively(f"{url}/d")
    assert (os.listdir(folder), (folder / "keep/f").read_bytes()) == (["keep"], b"new")


@pytest.mark.parametrize("atomic", [False, True])
def test_lost_connection(sftp, sftp_server, atomic):
    _, url, folder = sftp
    (folder / "f").write_bytes(b"old")
    with Relay(sftp_server[0]["port"]) as relay:
        options = {**sftp_server[0], "port": relay.port, "host_key_policy": "auto_add"}
        env = Env(storage_options={"sftp": options})
        reader = env.new_random_access_file(f"{url}/f")
        writer = env.new_writable_file(f"{url}/g", atomic=atomic)
        writer.append(b"new")
        writer.flush()
        relay.hang_up()
        time.sleep(0.1)  # The client has then seen the connection end, with nothing under way.
        with pytest.raises(errors.UnavailableError):
            writer.close()
        assert reader.read(0, 9) == b"old"
    assert sorted(os.listdir(folder)) == (["f"] if atomic else ["f", "g"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_sftp_after_fork_and_pickle(sftp):
    env, url, _ = sftp
    env.write_file(f"{url}/parent", b"")
    child = multiprocessing.get_context("fork").Process(
        target=env.create_dir, args=[f"{url}/child"]
    )
    child.start()
    child.join()
    pickle.loads(pickle.dumps(env)).create_dir(f"{url}/copy")
    assert env.get_children(url) == ["child", "copy", "parent"]


def test_registered_sftp_filesystem(sftp, sftp_server):
    env, _, folder = sftp
    options = {key: value for key, value in sftp_server[0].items() if key != "known_hosts"}
    env.register_file_system("box", fsspec.filesystem("sftp", **options, skip_instance_cache=True))
    env.write_file(f"box://{folder.name}/f", b"data", atomic=True)
    assert (folder / "f").read_bytes() == b"data"


def test_http_address_is_a_url(http_server, tmp_path):
    address, folder = http_server
    name = servers.unique_name()
    (folder / name).mkdir()
    (folder / name / "a b#c").write_bytes(b"data")
    os.utime(folder / name / "a b#c", (1_000_000, 1_000_000))
    env = Env()
    assert env.get_children(f"{address}/{name}") == ["a%20b%23c"]
    url = f"{address}/{name}/a%20b%23c?signature=1#fragment"
    assert env.stat(url) == (4, 1_000_000 * 10**9, False)
    env.copy_file(url, tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == b"data"


def test_http_reader_never_mixes_versions_or_takes_half_a_body(http_server):
    address, folder = http_server
    file = folder / servers.unique_name()
    file.write_bytes(b"old " * 1000)
    with Proxy(address) as proxy:
        url, env = f"{proxy.endpoint}/{file.name}", Env()
        proxy.on("", "cut reply")
        assert env.read_file(url) == b"old " * 1000
        reader = env.new_random_access_file(url)
        file.write_bytes(b"new " * 1000)
        os.utime(file, (0, 0))
        try:
            outcome = reader.read(4, 3)
        except errors.AbortedError:
            outcome = "aborted"
        assert outcome in (b"old", "aborted")


@pytest.mark.parametrize("option", ["key_filename", "known_hosts"])
def test_missing_local_file_is_not_absence(sftp_server, tmp_path, option):
    env = Env(storage_options={"sftp": {**sftp_server[0], option: f"{tmp_path}/typo"}})
    with pytest.raises(errors.InvalidArgumentError, match=r"local file .*typo"):
        env.file_exists("sftp:///")


def test_server_part_of_a_pattern_is_literal(fake_env):
    for server in ("sftp://me:p*ss[1]\\@host", "ssh://[::1]:22"):
        fake_env.recursively_create_dir(f"{server}/d/e")
        assert fake_env.get_matching_paths(f"{server}/*/e") == [f"{server}/d/e"]


def test_no_entry_of_the_root_is_taken_for_a_host(sftp):
    env, url, _ = sftp
    with pytest.raises(errors.InvalidArgumentError, match="no host"):
        next(env.walk("sftp://"))
    assert env.get_matching_paths(f"{url}*") == [url]


def test_sftp_names_that_are_not_utf8(sftp):
    env, url, folder = sftp
    name = os.fsdecode(b"caf\xe9")
    env.create_dir(f"{url}/{name}")
    (folder / name / "link").symlink_to(name)
    env.write_file(f"{url}/{name}/link", b"data", atomic=True)
    env.copy_file(f"{url}/{name}/{name}", f"{url}/{name}/link2")
    env.copy_file(f"{url}/{name}/link2", f"{url}/{name}/{name}")
    assert env.get_children(f"{url}/{name}") == [name, "link", "link2"]
    assert (folder / name / name).read_bytes() == b"data"
    env.delete_recursively(f"{url}/{name}")
    assert os.listdir(folder) == []
