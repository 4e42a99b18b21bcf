"""Logging in to OpenSSH: what works, and one clear error for what does not."""

import os
import subprocess
from pathlib import Path

import asyncssh
import paramiko
import pytest

from tests.support.openssh import KEY_TYPES, certify, make_key, openssh, program
from tests.support.relay import Relay
from tests.support.servers import running
from tfenv import Env, errors


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with openssh(tmp_path_factory.mktemp("sshd"), "MaxAuthTries 3") as server:
        yield server


def log_in(server, **more):
    env = Env(storage_options={"sftp": {**server.options, **more}})
    assert env.is_directory(f"sftp://{server.folder}")


def refusal(server, error=errors.UnauthenticatedError, **more):
    """Return the message of a login that fails, and is not tried again."""
    with Relay(server.options["port"]) as relay, pytest.raises(error) as raised:
        log_in(server, port=relay.port, **more)
    assert len(relay.links) <= 1
    return str(raised.value)


@pytest.mark.parametrize(
    "form", [*KEY_TYPES, "rsa -m PEM", "ecdsa -m PEM", "ecdsa -b 384", "ecdsa -b 521"]
)
def test_key_is_offered_once(server, tmp_path, form):
    key = make_key(tmp_path / "key", *form.split())
    before = server.log_count("Failed publickey")
    assert f"{str(key)!r} did not suffice" in refusal(server, key_filename=[key, key])
    assert server.log_count("Failed publickey") == before + 1
    server.authorize(key)
    log_in(server, key_filename=key)


@pytest.mark.parametrize("form", [*KEY_TYPES, "rsa -m PEM"])
def test_passphrase(server, tmp_path, form):
    key = make_key(tmp_path / "key", *form.split(), passphrase="open sesame")
    server.authorize(key)
    assert "Passphrase must be specified" in refusal(server, key_filename=key)
    message = refusal(server, key_filename=key, passphrase="open barley")
    assert "is not usable" in message and "barley" not in message
    log_in(server, key_filename=key, passphrase="open sesame")
    log_in(server, key_filename=key, password="open sesame")


def test_a_wrong_passphrase_that_happens_to_give_valid_padding(server, tmp_path):
    key = make_key(tmp_path / "key", "rsa", "-m", "PEM", passphrase="open sesame")

    def gives_nonsense(guess):
        with pytest.raises(ValueError) as raised:
            asyncssh.read_private_key(key, guess)
        return "decrypt" not in str(raised.value)

    guess = next(filter(gives_nonsense, map(str, range(100_000))))
    assert "is not usable" in refusal(server, key_filename=key, passphrase=guess)


@pytest.mark.parametrize("case", ["empty", "binary", "public", "cut", "folder", "absent"])
def test_bad_key_file(server, tmp_path, case):
    lines = (server.folder / "user").read_bytes().splitlines(keepends=True)
    (tmp_path / "empty").touch()
    (tmp_path / "binary").write_bytes(bytes(range(256)))
    (tmp_path / "public").write_bytes((server.folder / "user.pub").read_bytes())
    (tmp_path / "cut").write_bytes(b"".join(lines[:3] + lines[-1:]))
    (tmp_path / "folder").mkdir()
    name = str(tmp_path / case)
    assert name in refusal(server, errors.InvalidArgumentError, key_filename=name)


def test_later_credentials_are_still_tried(server, sftp_server, tmp_path):
    (tmp_path / "bad").touch()
    useless = [
        tmp_path / "bad",
        make_key(tmp_path / "locked", passphrase="open sesame"),
        make_key(tmp_path / "rejected", "ecdsa"),
    ]
    log_in(server, key_filename=[*useless, server.options["key_filename"]])
    env = Env(storage_options={"sftp": {**sftp_server[0], "key_filename": useless[:2]}})
    assert env.is_directory("sftp:///")


def test_nothing_that_the_server_takes(server):
    assert "no password or key" in refusal(server, key_filename=None)
    assert "that the server takes" in refusal(server, key_filename=None, password="word")


def test_server_hangs_up_after_too_many_keys(server, tmp_path):
    keys = [make_key(tmp_path / str(number)) for number in range(5)]
    assert "Too many authentication failures" in refusal(server, key_filename=keys)


def test_key_given_as_text(server):
    path = server.options["key_filename"]
    log_in(server, key_filename=None, pkey=Path(path).read_text())
    with pytest.raises(errors.InvalidArgumentError, match="pkey must be the text"):
        log_in(server, pkey=paramiko.Ed25519Key.from_private_key_file(path))


def test_other_options_of_paramiko(server):
    disabled = {"pubkeys": ["rsa-sha2-256", "rsa-sha2-512"], "ciphers": ["aes128-ctr"]}
    log_in(server, timeout=5, compress=True, gss_auth=False, disabled_algorithms=disabled)
    with pytest.raises(errors.InvalidArgumentError, match="ProxyJump"):
        log_in(server, sock=object())


@pytest.mark.parametrize("kind", KEY_TYPES)
def test_user_certificate(server, tmp_path, kind):
    key, authority = make_key(tmp_path / "key", kind), make_key(tmp_path / "authority")
    server.authorize(authority, "cert-authority ")
    certificate = certify(key, authority, "-n", server.options["username"])
    log_in(server, key_filename=key)
    log_in(server, key_filename=certificate)


def test_usual_key_files(server, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/id_rsa").write_text("not a key")
    key = make_key(tmp_path / ".ssh/id_ecdsa", "ecdsa")
    assert "id_ecdsa' did not suffice" in refusal(server, key_filename=None, look_for_keys=True)
    server.authorize(key)
    log_in(server, key_filename=None, look_for_keys=True)
    refusal(server, key_filename=None, look_for_keys=False)


def test_agent(server, tmp_path_factory, monkeypatch):
    address = tmp_path_factory.mktemp("agent") / "s"
    monkeypatch.setenv("SSH_AUTH_SOCK", str(address))
    with running([program("ssh-agent"), "-D", "-a", address], lambda: os.path.exists(address)):
        subprocess.run([program("ssh-add"), "-q", server.options["key_filename"]], check=True)
        log_in(server, key_filename=None, allow_agent=True)
        refusal(server, key_filename=None, allow_agent=False)
        config = address.with_name("config")
        for value in ("SSH_AUTH_SOCK", "$SSH_AUTH_SOCK", address):
            config.write_text(f"IdentityAgent {value}")
            log_in(server, key_filename=None, allow_agent=True, ssh_config=config)
        config.write_text("IdentityAgent none")
        refusal(server, key_filename=None, allow_agent=True, ssh_config=config)
        # The server takes three tries, so a key that is named must come before the agent's.
        strangers = [make_key(address.with_name(str(number))) for number in range(4)]
        subprocess.run([program("ssh-add"), "-qD"], check=True)
        subprocess.run([program("ssh-add"), "-q", *strangers], check=True)
        log_in(server, allow_agent=True)


def test_server_that_wants_two_keys(tmp_path):
    with openssh(tmp_path, "AuthenticationMethods publickey,publickey") as server:
        server.authorize(make_key(tmp_path / "second"))
        assert "did not suffice" in refusal(server)
        log_in(server, key_filename=[tmp_path / "user", tmp_path / "second"])
