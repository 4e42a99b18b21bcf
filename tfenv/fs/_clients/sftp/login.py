"""Logging in: each credential is offered once, and a failure says what became of each."""

from __future__ import annotations

import contextlib
import functools
import getpass
import io
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import paramiko
from paramiko import PKey, Transport
from paramiko.pkey import PublicBlob

from tfenv.errors import InvalidArgumentError, OpError, UnauthenticatedError

OPTIONS = (
    "username",
    "password",
    "pkey",
    "key_filename",
    "passphrase",
    "allow_agent",
    "look_for_keys",
)
_USUAL_KEYS = [
    f"~/{folder}/id_{kind}" for kind in ("rsa", "ecdsa", "ed25519") for folder in (".ssh", "ssh")
]
_CERTIFICATE_SUFFIX = "-cert.pub"
# The later classes do not check a key's type, and can make a wrong key of another's numbers.
_KEY_CLASSES = [
    getattr(paramiko, name)
    for name in ("Ed25519Key", "ECDSAKey", "RSAKey", "DSSKey")
    if hasattr(paramiko, name)
]

_FileName = str | os.PathLike[str]


class Login:
    """An `auth_strategy` for one connection, with the options and order of `SSHClient.connect`.

    That method's own login reports only its last error, which for a rejected key is a complaint
    about reading it as a key of another type.
    """

    def __init__(
        self,
        username: str | None = None,
        password: str | None = None,
        pkey: PKey | None = None,
        key_filename: _FileName | Sequence[_FileName] | None = None,
        passphrase: str | None = None,
        allow_agent: bool = True,
        look_for_keys: bool = True,
    ) -> None:
        if not isinstance(pkey, PKey | None):
            raise InvalidArgumentError(f"pkey must be a paramiko.PKey, not {type(pkey).__name__}")
        names = [key_filename] if isinstance(key_filename, str | os.PathLike) else key_filename
        self._files = [os.fspath(name) for name in names or ()]
        self._username = getpass.getuser() if username is None else username
        self._password, self._pkey = password, pkey
        self._passphrase = password if passphrase is None else passphrase
        self._allow_agent, self._look_for_keys = allow_agent, look_for_keys
        self._failures: list[str] = []
        self._error_class: type[OpError] = UnauthenticatedError

    def authenticate(self, transport: Transport) -> None:
        with contextlib.ExitStack() as stack:
            for label, offer in self._offers(transport, stack):
                try:
                    offer()
                except paramiko.BadAuthenticationType as error:
                    self._failures.append(f"{label} is not among {error.allowed_types}")
                except paramiko.AuthenticationException:
                    verdict = "was rejected" if transport.is_active() else "was not accepted"
                    self._failures.append(f"{label} {verdict}")
                except (paramiko.SSHException, EOFError, OSError) as error:
                    if not self._failures and not transport.is_active():
                        raise  # The network failed before the server had judged anything.
                    self._failures.append(f"{label} could not be offered ({error})")
                else:
                    if transport.is_authenticated():
                        return
                    self._failures.append(f"{label} was accepted, but is not enough")
                if not transport.is_active():
                    self._failures.append("the server closed the connection")
                    break
        reasons = "; ".join(self._failures) or "there is no password or key to offer"
        raise self._error_class(f"Cannot log in: {reasons}")

    def _offers(
        self, transport: Transport, stack: contextlib.ExitStack
    ) -> Iterator[tuple[str, Callable[[], object]]]:
        next_methods: set[str] = set()

        def offer_key(key: PKey) -> None:
            next_methods.update(transport.auth_publickey(self._username, key))

        offered = set()
        for label, key in self._keys(stack):
            if (identity := _identity(key)) not in offered:
                offered.add(identity)
                yield label, functools.partial(offer_key, key)
            if next_methods - {"publickey"}:  # The server now wants a second factor.
                break
        if (password := self._password) is not None:
            yield "the password", lambda: transport.auth_password(self._username, password)
        elif "keyboard-interactive" in next_methods:
            yield "the typed answer", lambda: transport.auth_interactive_dumb(self._username)

    def _keys(self, stack: contextlib.ExitStack) -> Iterator[tuple[str, PKey]]:
        if self._pkey is not None:
            yield "the key in pkey", self._pkey
        for name in self._files:
            yield from self._key_in(name, is_named=True)
        if self._allow_agent:
            try:
                keys = stack.enter_context(contextlib.closing(paramiko.Agent())).get_keys()
            except (paramiko.SSHException, OSError) as error:
                self._failures.append(f"the agent failed ({error})")
            else:
                yield from ((f"the agent's key {key.fingerprint}", key) for key in keys)
        for name in _USUAL_KEYS if self._look_for_keys else ():
            with contextlib.suppress(OSError):
                yield from self._key_in(name, is_named=False)

    def _key_in(self, name: str, *, is_named: bool) -> Iterator[tuple[str, PKey]]:
        """Yield the key in a file, or else note why not, since another credential may still do."""
        label = f"the key {name!r}"
        path = os.path.expanduser(name).removesuffix(_CERTIFICATE_SUFFIX)
        text = Path(path).read_text("ascii", errors="replace")
        try:
            key = _parse_key(text, self._passphrase)
            if name.endswith(_CERTIFICATE_SUFFIX) or os.path.isfile(path + _CERTIFICATE_SUFFIX):
                key.load_certificate(paramiko.Message(_certificate_of(path)))
        except paramiko.PasswordRequiredException as error:
            self._failures.append(f"{label} {error}")
        except ValueError as error:
            self._failures.append(f"{label} is not usable ({error})")
            if is_named:
                self._error_class = InvalidArgumentError
        else:
            yield label, key


def _certificate_of(path: str) -> bytes:
    return PublicBlob.from_file(path + _CERTIFICATE_SUFFIX).key_blob


def _parse_key(text: str, passphrase: str | None) -> PKey:
    is_locked = False
    for secret in (None, passphrase):
        for key_class in _KEY_CLASSES:
            try:
                key: PKey = key_class.from_private_key(io.StringIO(text), secret)
            except Exception as error:  # Each class has its own errors for what it cannot read.
                is_locked |= isinstance(error, paramiko.PasswordRequiredException)
            else:
                return key
        if not is_locked:
            raise ValueError("it is no RSA, ECDSA or Ed25519 private key in a form paramiko reads")
        if not passphrase:
            raise paramiko.PasswordRequiredException("needs the option passphrase")
    raise paramiko.PasswordRequiredException("cannot be unlocked with that passphrase")


def _identity(key: PKey) -> bytes:
    """Return what the server would be shown, which for a certified key is the certificate."""
    if isinstance(key, paramiko.AgentKey):
        return key.blob
    return key.public_blob.key_blob if key.public_blob else key.asbytes()
