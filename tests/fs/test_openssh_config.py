"""OpenSSH's configuration, jump hosts and the home folder."""

import os
import subprocess
import sys

import fsspec
import pytest

from tests.support.openssh import make_key, openssh, program, public_key
from tfenv import Env, errors, use_env
from tfenv.fs._clients.sftp import config
from tfenv.testing import FileSystemContract

ALONE = {"allow_agent": False, "look_for_keys": False}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    (folder / "home").mkdir()
    with openssh(folder, f"ForceCommand internal-sftp -d {folder}/home") as server:
        yield server


@pytest.fixture(scope="module")
def jump(tmp_path_factory):
    settings = "DisableForwarding no", "PermitOpen 127.0.0.1:*"
    with openssh(tmp_path_factory.mktemp("jump"), *settings) as server:
        yield server


def section(name, server, *more):
    given = server.options
    lines = [*more, "HostName 127.0.0.1", f"Port {given['port']}", f"User {given['username']}"]
    lines += [f"IdentityFile {server.folder}/absent", f"IdentityFile {given['key_filename']}"]
    lines += [f"UserKnownHostsFile {server.folder}/absent {given['known_hosts']}"]
    return f"Host {name}\n" + "".join(f"  {line}\n" for line in lines)


def configured(folder, text, **more):
    (folder / "config").write_text(text)
    return Env(storage_options={"sftp": {**ALONE, "ssh_config": folder / "config", **more}})


class TestThroughAJumpHost(FileSystemContract):
    @pytest.fixture(scope="class")
    @staticmethod
    def backend(target, jump, tmp_path_factory):
        text = section("box", target, "ProxyJump gate") + section("gate", jump)
        before = jump.log_count("Accepted publickey")
        yield configured(tmp_path_factory.mktemp("config"), text).get_file_system("sftp")
        assert jump.log_count("Accepted publickey") > before

    @pytest.fixture
    def location(self, backend, tmp_path):
        (env := Env()).register_file_system("sftp", backend)
        return env, f"sftp://box{tmp_path}"


def test_the_usual_file_and_the_home_folder(target, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".ssh").mkdir()
    text = section("box", target, "RemoteCommand tmux", "RequestTTY force", "ConnectTimeout 1m")
    (tmp_path / ".ssh/config").write_text(text)
    env = Env(storage_options={"sftp": {"allow_agent": False}})
    env.recursively_create_dir("sftp://box/~/d/e")
    env.write_file("sftp://box/~/d/f", b"data", atomic=True)
    env.rename_file("sftp://box/~/d/f", "sftp://box/~/g")
    assert (target.folder / "home/g").read_bytes() == b"data"
    assert env.get_matching_paths("sftp://box/~/*") == ["sftp://box/~/d", "sftp://box/~/g"]
    with pytest.raises(errors.InvalidArgumentError, match="itself"):
        env.copy_file("sftp://box/~/g", f"sftp://box{target.folder}/home/g")
    assert env.get_file_system("sftp").is_root("sftp://box/~/")
    with pytest.raises(errors.UnauthenticatedError, match="for user nobody"):
        env.stat("sftp://nobody@box/")


def test_two_jumps(target, jump, tmp_path):
    before = jump.log_count("Accepted publickey")
    text = section("box", target) + "Match final originalhost box\n  ProxyJump gate,gate\n"
    assert configured(tmp_path, text + section("gate", jump)).is_directory("sftp://box/")
    assert jump.log_count("Accepted publickey") == before + 2


def test_a_jump_hosts_key_is_checked_too(target, jump, tmp_path):
    (tmp_path / "hosts").write_text(f"* {public_key(make_key(tmp_path / 'other'))}")
    for file, words in [("none", "is not known"), (tmp_path / "hosts", "does not match")]:
        gate = section("gate", jump, f"UserKnownHostsFile {file}", "GlobalKnownHostsFile none")
        env = configured(tmp_path, section("box", target, "ProxyJump gate") + gate)
        with pytest.raises(errors.UnauthenticatedError, match=f"{jump.options['port']} .* {words}"):
            env.stat("sftp://box/")


@pytest.mark.parametrize(
    ("earlier", "home", "later"),
    [("", "~", ""), ("ProxyJump none", "$HOME", ""), ("", "~", "ProxyJump 127.0.0.1:1")],
)
def test_a_proxy_command(target, tmp_path, monkeypatch, earlier, home, later):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "relay.py").write_text("""import os, select, socket, sys
with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as server:
    ends = {0: server.fileno(), server.fileno(): 1}
    while data := os.read(ready := select.select(ends, [], [])[0][0], 4096):
        os.write(ends[ready], data)
""")
    command = f"ProxyCommand {sys.executable} {home}/relay.py %h {target.options['port']}"
    env = configured(
        tmp_path, section("box", target, earlier, command, "Port 1", later), deadline=5
    )
    assert env.is_directory("sftp://box/")


@pytest.mark.parametrize(
    ("lines", "jumps"),
    [(("ProxyCommand none", "ProxyJump gate"), 0), (("ProxyJump gate", "ProxyCommand false"), 1)],
)
def test_the_first_route_counts(target, jump, tmp_path, lines, jumps):
    before = jump.log_count("Accepted publickey")
    text = section("box", target, *lines) + section("gate", jump)
    assert configured(tmp_path, text, deadline=5).is_directory("sftp://box/")
    assert jump.log_count("Accepted publickey") == before + jumps


def test_the_systems_file_comes_after_the_users(target, tmp_path, monkeypatch):
    user, system, revoked = tmp_path / ".ssh/config", tmp_path / "etc", tmp_path / "revoked"
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(config, "_SYSTEM_FOLDER", system)
    user.parent.mkdir()
    user.write_text(section("127.0.0.1", target))
    system.mkdir()
    (system / "ssh_config").write_text("Port 1\nInclude *.conf\n")
    (system / "keys.conf").write_text(f"RevokedHostKeys {revoked}\n")
    revoked.write_text(public_key(target.folder / "host_ed25519"))
    with pytest.raises(errors.UnauthenticatedError, match="is revoked"):
        Env(storage_options={"sftp": {**ALONE, "deadline": 5}}).stat("sftp://127.0.0.1/")
    assert configured(tmp_path, user.read_text()).is_directory("sftp://127.0.0.1/")


def test_a_key_that_was_given_is_offered(target, tmp_path):
    text = section("box", target, "PubkeyAuthentication no")
    with pytest.raises(errors.UnauthenticatedError):
        configured(tmp_path, text).stat("sftp://box/")
    env = configured(tmp_path, text, key_filename=target.options["key_filename"])
    assert env.is_directory("sftp://box/")


def test_a_command_that_lists_hosts(target, tmp_path):
    def connect(command, *more):
        text = section("box", target, f"KnownHostsCommand {command}", *more)
        return configured(tmp_path, text).is_directory("sftp://box/")

    key = public_key(target.folder / "host_ed25519")
    assert connect(f'/bin/echo "%H {key}"', "UserKnownHostsFile none")
    for command, words in [(f"/bin/echo @revoked %H {key}", "revoked"), ("/bin/false", "with 1")]:
        with pytest.raises(errors.UnauthenticatedError, match=words):
            connect(command)
    with pytest.raises(errors.InvalidArgumentError, match="'%K' in KnownHostsCommand"):
        connect("/bin/echo %K")


@pytest.mark.parametrize(
    ("text", "words"),
    [("Host *\n  ProxyJump 127.0.0.1\n", "more than 8 hosts"), ("Port many\n", "config line 1")],
)
def test_a_bad_file_is_named(tmp_path, text, words):
    with pytest.raises(errors.InvalidArgumentError, match=words):
        configured(tmp_path, text).stat("sftp://127.0.0.1:1/")


def test_the_usual_file_with_a_final_match(target, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/config").write_text("Match final all\n" + section("127.0.0.2", target))
    for more in ({}, {"ssh_config": "~/.ssh/config"}):
        env = Env(storage_options={"sftp": {**ALONE, "deadline": 5, **more}})
        assert env.is_directory("sftp://127.0.0.2/")


def test_a_changed_key_is_refused_under_its_alias(target, tmp_path):
    (tmp_path / "hosts").write_text(f"box {public_key(make_key(tmp_path / 'other'))}")
    text = section("box", target, "HostKeyAlias box", f"UserKnownHostsFile {tmp_path}/hosts")
    with pytest.raises(errors.UnauthenticatedError, match=r"of box .* does not match"):
        configured(tmp_path, text, host_key_policy="auto_add").stat("sftp://box/")


def test_revoked_host_keys(target, tmp_path):
    def connect():
        text = section("box", target, f"RevokedHostKeys {revoked}")
        return configured(tmp_path, text).is_directory("sftp://box/")

    revoked, key = tmp_path / "revoked", target.folder / "host_ed25519"
    with pytest.raises(errors.InvalidArgumentError, match="missing"):
        connect()
    revoked.write_text(other := f"# Stolen:\n{public_key(make_key(tmp_path / 'other'))}\n")
    assert connect()
    revoked.write_text(other + public_key(key))
    with pytest.raises(errors.UnauthenticatedError, match="is revoked"):
        connect()
    subprocess.run([program("ssh-keygen"), "-qk", "-f", revoked, f"{key}.pub"], check=True)
    with pytest.raises(errors.InvalidArgumentError, match="binary"):
        connect()


# Each of these leads from a short name to 127.0.0.1, whose section only a second pass can match.
SECOND_PASSES = {
    "box": "CanonicalizeHostname yes\nHost box\n  HostName 127.0.0.1\n",
    "last": "Host last\n  HostName 127.0.0.1\nMatch final all\n",
    "127.0": "CanonicalizeHostname yes\nCanonicalDomains 0.1\n",
}


@pytest.mark.parametrize("name", SECOND_PASSES)
def test_the_section_of_the_full_name_applies(target, tmp_path, name):
    (revoked := tmp_path / "revoked").touch()
    text = SECOND_PASSES[name] + section("127.0.0.1", target, f"RevokedHostKeys {revoked}")
    assert configured(tmp_path, text, deadline=5).is_directory(f"sftp://{name}/")
    revoked.write_text(public_key(target.folder / "host_ed25519"))
    with pytest.raises(errors.UnauthenticatedError, match="is revoked"):
        configured(tmp_path, text, deadline=5).stat(f"sftp://{name}/")


def test_the_jump_host_of_the_full_name_is_used(target, jump, tmp_path):
    before = jump.log_count("Accepted publickey")
    text = SECOND_PASSES["box"] + section("gate", jump, "ProxyJump none")
    text += section("127.0.0.1", target, "ProxyJump gate")
    assert configured(tmp_path, text).is_directory("sftp://box/")
    assert jump.log_count("Accepted publickey") == before + 1


def test_a_command_in_a_match_runs_once(target, tmp_path):
    text = f'Match exec "echo ran >> {tmp_path}/runs"\n' + section("box", target)
    assert configured(tmp_path, text).is_directory("sftp://box/")
    assert (tmp_path / "runs").read_text() == "ran\n"


@pytest.fixture
def two_names(target, tmp_path):
    """An Env to which `box` and `alias` are one server, with the file `in/f` in `tmp_path`."""
    (tmp_path / "in").mkdir()
    (tmp_path / "in/f").write_bytes(b"data")
    os.utime(tmp_path / "in/f", (1e9, 1e9))
    return configured(tmp_path, section("box alias", target))


def test_a_mirror_does_not_delete_its_source_under_another_name(two_names, tmp_path):
    (tmp_path / "in/in").mkdir()
    (tmp_path / "in/in/g").write_bytes(b"data")
    src, dst = f"sftp://box{tmp_path}/in/in", f"sftp://alias{tmp_path}/in"
    with pytest.raises(errors.InvalidArgumentError, match="own source"):
        two_names.mirror_tree(src, dst, delete=True)
    assert (tmp_path / "in/in/g").read_bytes() == b"data"


def test_a_tree_is_not_moved_onto_itself_under_another_name(two_names, tmp_path):
    src, dst = f"sftp://box{tmp_path}/in", f"sftp://alias{tmp_path}/"
    with pytest.raises(errors.InvalidArgumentError, match="onto itself"):
        two_names.as_fsspec("sftp").mv(src, dst, recursive=True)
    assert [path.read_bytes() for path in (tmp_path / "in").iterdir()] == [b"data"]


def test_a_librarys_options_are_honoured(two_names, tmp_path):
    pandas, url = pytest.importorskip("pandas"), f"ssh://box{tmp_path}/in/f"
    with use_env(two_names, fsspec=True):
        with pytest.raises(errors.UnauthenticatedError, match="is not known"):
            pandas.read_csv(url, storage_options={"known_hosts": os.devnull})
        # pandas adds `anon` for a second try after a refusal, which must not hide the first.
        assert list(pandas.read_csv(url, storage_options={"anon": True})) == ["data"]


def test_a_librarys_address_is_not_used_for_another_host(two_names, tmp_path):
    with use_env(two_names, fsspec=True):
        fs = fsspec.filesystem("sftp", host="box", username="nobody", compress=True)
        assert fs.cat_file(f"sftp://alias{tmp_path}/in/f") == b"data"
