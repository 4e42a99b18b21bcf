"""A real OpenSSH server on loopback. It sees the whole disk, so tests stay in their own folder."""

import contextlib
import getpass
import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.servers import free_port, is_listening, running

KEY_TYPES = ("ed25519", "ecdsa", "rsa")
_SETTINGS = """
PidFile none
StrictModes no
UsePAM no
PasswordAuthentication no
KbdInteractiveAuthentication no
DisableForwarding yes
PermitUserRC no
Subsystem sftp internal-sftp
ForceCommand internal-sftp
LogLevel VERBOSE
"""
# As root, sshd needs the folder /run/sshd, which it gets in a mount namespace of its own.
_UNSHARE = ["unshare", "--mount", "--pid", "--kill-child", "sh", "-c"]
_PREPARE = 'mount -t tmpfs none /run && mkdir -m755 /run/sshd && exec "$@"'


class Server(NamedTuple):
    """`options` log in with a key. `folder` holds the host keys `host_*`, and the log."""

    options: dict
    folder: Path

    def log_count(self, words):
        return (self.folder / "log").read_text().count(words)

    def authorize(self, key, prefix=""):
        with (self.folder / "authorized_keys").open("a") as file:
            file.write(f"{prefix}{public_key(key)}\n")


def program(name):
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    if path is None:
        pytest.skip(f"OpenSSH's {name} is not installed")
    return path


def make_key(path, kind="ed25519", *flags, passphrase=""):
    size = ["-b", "2048"] if kind == "rsa" else []
    command = [program("ssh-keygen"), "-q", "-t", kind, "-a", "1", "-N", passphrase, "-f", path]
    subprocess.run([*command, *size, *flags], check=True)
    return path


def certify(key, authority, *flags):
    """Write the certificate of `key` beside it, and return its path."""
    command = [program("ssh-keygen"), "-q", "-s", authority, "-I", "test", *flags, f"{key}.pub"]
    subprocess.run(command, check=True)
    return Path(f"{key}-cert.pub")


def public_key(key):
    """Return the type and the text of a key, as they stand in `known_hosts`."""
    return " ".join(Path(f"{key}.pub").read_text().split()[:2])


def _launcher():
    if os.geteuid() != 0:
        return []
    prefix = [*_UNSHARE, _PREPARE, "sh"]
    if shutil.which("unshare") and not subprocess.run([*prefix, "true"]).returncode:
        return prefix
    if not os.path.isdir("/run/sshd"):
        pytest.skip("sshd needs /run/sshd as root, and no mount namespace can be made here")
    return []


@contextlib.contextmanager
def openssh(folder, *settings):
    """Yield a `Server` with `settings` first in its `sshd_config`, and any keys in `folder`."""
    command = [*_launcher(), program("sshd"), "-D", "-E", folder / "log", "-f", folder / "config"]
    keys = [path.with_suffix("") for path in folder.glob("host_*.pub") if "-cert" not in path.name]
    keys = keys or [make_key(folder / "host_ed25519")]
    # Newer servers shut out an address after a few failed logins, which these tests make.
    probe = [program("sshd"), "-G", "-f", os.devnull, "-o", "PerSourcePenalties no"]
    has_penalties = not subprocess.run(probe, capture_output=True).returncode
    port = free_port()
    lines = [
        *settings,
        *["PerSourcePenalties no"] * has_penalties,
        f"ListenAddress 127.0.0.1:{port}",
        f"AuthorizedKeysFile {folder}/authorized_keys",
        *(f"HostKey {key}" for key in keys),
        *(f"HostCertificate {path}" for path in folder.glob("host_*-cert.pub")),
    ]
    (folder / "config").write_text("\n".join(lines) + _SETTINGS)
    (folder / "known_hosts").write_text(f"* {public_key(keys[0])}\n")
    options = {
        "host": "127.0.0.1",
        "port": port,
        "username": getpass.getuser(),
        "key_filename": str(make_key(folder / "user")),
        "allow_agent": False,
        "look_for_keys": False,
        "known_hosts": str(folder / "known_hosts"),
    }
    server = Server(options, folder)
    server.authorize(folder / "user")
    with running(command, lambda: is_listening(port)):
        yield server
