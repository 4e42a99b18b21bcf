"""Whether to trust a server's key, by OpenSSH's rules for `known_hosts` files."""

from __future__ import annotations

import base64
import contextlib
import fnmatch
import hmac
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from paramiko import Message, PKey
from paramiko.pkey import UnknownKeyType

from tfenv.clock import NANOS_PER_SECOND, SYSTEM_CLOCK
from tfenv.errors import UnauthenticatedError

_USUAL_FILES = (
    "~/.ssh/known_hosts",
    "~/.ssh/known_hosts2",
    "/etc/ssh/ssh_known_hosts",
    "/etc/ssh/ssh_known_hosts2",
)
_PLAIN, _AUTHORITY, _REVOKED = "", "@cert-authority", "@revoked"
_CERTIFICATE_SUFFIX = "-cert-v01@openssh.com"
_HOST_CERTIFICATE = 2
_SHA1_SIGNATURES = (b"ssh-rsa", b"ssh-dss")


class _Entry(NamedTuple):
    marker: str
    key_type: str
    key: bytes
    place: str


class KnownHosts:
    """What `file`, or else the usual files, say of one server."""

    def __init__(self, host: str, port: int, file: str | os.PathLike[str] | None) -> None:
        self._host = host.lower()
        self._name = self._host if port == 22 else f"[{self._host}]:{port}"
        lines = list(_numbered_lines(file))
        # OpenSSH falls back on the lines for the bare name, but those cannot contradict a key.
        self._entries = _entries_for(self._name, lines)
        self._fallback = _entries_for(self._host, lines) if port != 22 else []

    def preferred(self, algorithms: Sequence[str]) -> list[str]:
        """Order host key algorithms so that a server with several keys shows one that is listed."""
        entries = self._entries + self._fallback
        markers = {entry.marker for entry in entries}
        listed = [e.key_type for e in self._entries if e.marker == _PLAIN]
        listed = listed or [e.key_type for e in self._fallback if e.marker == _PLAIN]

        def rank(algorithm: str) -> tuple[bool, bool]:
            is_certificate = algorithm.endswith(_CERTIFICATE_SUFFIX)
            may_pass = _key_type(algorithm) in listed or (is_certificate and _AUTHORITY in markers)
            return not may_pass, not is_certificate

        if markers <= {_PLAIN}:  # A certificate could change nothing.
            algorithms = [name for name in algorithms if not name.endswith(_CERTIFICATE_SUFFIX)]
        return sorted(algorithms, key=rank)

    def why_unknown(self, key: PKey) -> str | None:
        """Return None if `key` is trusted, and otherwise words for an error.

        A key that is revoked, or differs from those that are listed, is `UnauthenticatedError`.
        """
        subject = f"The host key of {self._name} ({key.fingerprint})"
        certificate = _Certificate(key) if key.public_blob else None
        signer = certificate.signer if certificate else None
        remark = ""
        for entries in (self._entries, self._fallback):
            for entry in entries:
                if entry.marker == _REVOKED and entry.key in (key.asbytes(), signer):
                    whose = "" if entry.key == key.asbytes() else " has a signer that"
                    raise UnauthenticatedError(f"{subject}{whose} is revoked by {entry.place}")
            if certificate and any(e.marker == _AUTHORITY and e.key == signer for e in entries):
                if (flaw := certificate.flaw(self._host)) is None:
                    return None
                remark = f", and its certificate {flaw}"
            plain = [entry for entry in entries if entry.marker == _PLAIN]
            if any(entry.key == key.asbytes() for entry in plain):
                return None
            if plain and entries is self._entries:
                raise UnauthenticatedError(f"{subject} does not match {plain[-1].place}{remark}")
        return f"{subject} is not known{remark}"


class _Certificate:
    """The certificate that came with a host's key, laid out as in OpenSSH's `PROTOCOL.certkeys`."""

    def __init__(self, key: PKey) -> None:
        assert key.public_blob
        message, plain = Message(key.public_blob.key_blob), Message(key.asbytes())
        for each in (message, message, plain):  # These are the type, the nonce, and the type.
            each.get_binary()
        while plain.get_remainder():  # The key's own fields come next, whatever its type.
            plain.get_binary()
            message.get_binary()
        _serial, self._kind, _label = message.get_int64(), message.get_int(), message.get_binary()
        principals, self._hosts = Message(message.get_binary()), []
        while principals.get_remainder():
            self._hosts.append(principals.get_binary().decode(errors="replace"))
        self._valid_from, self._valid_until = message.get_int64(), message.get_int64()
        self._critical_options, _, _, self.signer = (message.get_binary() for _ in range(4))
        self._signed = message.get_so_far()
        self._signature = message.get_binary()

    def flaw(self, host: str) -> str | None:
        """Say why this does not vouch for `host`, given that its signer is trusted."""
        if Message(self._signature).get_binary() in _SHA1_SIGNATURES:
            return "is signed with SHA-1"
        if not self._is_signed():
            return "has a signature that cannot be verified"
        if self._kind != _HOST_CERTIFICATE:
            return "is not for a host"
        now = SYSTEM_CLOCK.now_nanos() // NANOS_PER_SECOND
        if not self._valid_from <= now < self._valid_until:
            return "is not yet valid" if now < self._valid_from else "has expired"
        if self._hosts and host not in self._hosts:
            return f"is for other hosts: {self._hosts}"
        return "has critical options" if self._critical_options else None

    def _is_signed(self) -> bool:
        try:
            signer = PKey.from_type_string(Message(self.signer).get_text(), self.signer)
            return signer.verify_ssh_sig(self._signed, Message(self._signature))
        except Exception:  # Each type of key has its own errors for a malformed signature.
            return False


def _numbered_lines(file: str | os.PathLike[str] | None) -> Iterator[tuple[str, list[str]]]:
    """Yield the place and the fields of each line. Only a file that was named must be readable."""
    for name in _USUAL_FILES if file is None else [os.fspath(file)]:
        with contextlib.suppress(OSError) if file is None else contextlib.nullcontext():
            content = Path(os.path.expanduser(name)).read_bytes()
            for number, line in enumerate(content.split(b"\n"), 1):
                yield f"line {number} of {name}", [os.fsdecode(field) for field in line.split()]


def _entries_for(name: str, lines: list[tuple[str, list[str]]]) -> list[_Entry]:
    entries = []
    for place, fields in lines:
        is_marked = bool(fields) and fields[0] in (_AUTHORITY, _REVOKED)
        marker, fields = (fields[0], fields[1:]) if is_marked else (_PLAIN, fields)
        if len(fields) < 3 or fields[0].startswith(("#", "@")):
            continue
        if _is_for(name, fields[0]) and (key := _public_key(fields[1], fields[2], marker)):
            entries.append(_Entry(marker, _key_type(fields[1]), key, place))
    return entries


def _is_for(name: str, hosts: str) -> bool:
    if hosts.startswith("|1|"):
        try:
            salt, digest = (base64.b64decode(part) for part in hosts[3:].split("|"))
        except ValueError:
            return False
        return hmac.digest(salt, name.encode(), "sha1") == digest
    matching = [each for each in hosts.lower().split(",") if _is_like(name, each.removeprefix("!"))]
    return bool(matching) and not any(each.startswith("!") for each in matching)


def _is_like(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(name, pattern.replace("[", "[[]"))  # Only * and ? are special.


def _public_key(key_type: str, text: str, marker: str) -> bytes | None:
    """Decode the key of a line, or return None if it is damaged."""
    try:
        blob = base64.b64decode(text, validate=True)
        inner_type = Message(blob).get_text()
        if _key_type(inner_type) != _key_type(key_type):
            return None
        plain = PKey.from_type_string(inner_type, blob).asbytes()
    except UnknownKeyType:  # It still shows that the host is known, by some other key.
        return blob
    except Exception:  # Each type of key has its own errors.
        return None
    if inner_type.endswith(_CERTIFICATE_SUFFIX):  # To revoke a certificate revokes its key.
        return plain if marker == _REVOKED else blob
    return plain


def _key_type(algorithm: str) -> str:
    plain = algorithm.removesuffix(_CERTIFICATE_SUFFIX)
    return "ssh-rsa" if plain.startswith("rsa-sha2-") else plain
