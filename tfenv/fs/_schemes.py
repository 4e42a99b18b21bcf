"""The one table of built-in URL schemes, which real Envs and the fake both read."""

from typing import NamedTuple

from tfenv.errors import InvalidArgumentError


class KeyRules(NamedTuple):
    """What a store of buckets accepts as a key. `forbidden` maps text to its name in an error."""

    max_bytes: int
    forbidden: dict[str, str]

    def check(self, key: str) -> None:
        try:
            length = len(key.encode())
        except UnicodeEncodeError:
            raise InvalidArgumentError("A key must be valid Unicode") from None
        if length > self.max_bytes:
            raise InvalidArgumentError(f"A key may have at most {self.max_bytes} bytes")
        for text, described in self.forbidden.items():
            if text in key:
                raise InvalidArgumentError(f"A key on this store cannot hold {described}")


class Scheme(NamedTuple):
    """One backend. Its URLs begin with a bucket if it has `key_rules`, or else perhaps a host.

    `backend` is the class that sends its requests, as `module:name` within `_fsspec`. That needs
    `package`, which `extra` installs. Unless it `retries_requests`, whole calls are repeated.
    """

    aliases: tuple[str, ...]
    backend: str = ""
    package: str = "fsspec"
    extra: str = ""
    key_rules: KeyRules | None = None
    has_host: bool = False
    retries_requests: bool = True


_S3_KEYS = KeyRules(1024, {"?versionId=": "'?versionId=', which selects a version"})
_GCS_KEYS = KeyRules(1024, dict.fromkeys("\n\r", "a line break"))

SCHEMES = {
    "gs": Scheme(("gcs",), "gcs:GcsStore", "gcsfs", "gcs", _GCS_KEYS),
    "http": Scheme(("https",), "http:HttpFileSystem", "aiohttp", "http", has_host=True),
    "memory": Scheme(("ram",)),
    "s3": Scheme(("s3a",), "s3:S3Store", "s3fs", "s3", _S3_KEYS),
    "sftp": Scheme(
        ("ssh",), "sftp:SftpFileSystem", "paramiko", "sftp", has_host=True, retries_requests=False
    ),
}
_FAMILY_OF_ALIAS = {alias: name for name, row in SCHEMES.items() for alias in row.aliases}


def family_of(scheme: str) -> str:
    """Return the one name under which a scheme and its aliases share a filesystem."""
    return _FAMILY_OF_ALIAS.get(scheme, scheme)


def row_of(scheme: str) -> Scheme | None:
    return SCHEMES.get(family_of(scheme))
