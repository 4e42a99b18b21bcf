"""The one table of built-in URL schemes, which real Envs and the fake both read."""

from collections.abc import Mapping
from typing import NamedTuple

from tfenv._interrupts import import_whole
from tfenv.errors import InvalidArgumentError, UnimplementedError

# S3 and GCS end every link within this time, and Azure those that no account key has signed.
WEEK_SECONDS = 7 * 24 * 3600


class MetadataRules(NamedTuple):
    """What a store accepts as metadata. `key_pattern` is a regular expression, put in words by
    `key_words`. Without `keeps_case`, keys come back in lower case."""

    max_bytes: int
    key_pattern: str
    key_words: str
    keeps_case: bool = True

    def checked(self, given: Mapping[str, str], kept: Mapping[str, str]) -> dict[str, str]:
        """Return what the store will hold if `given` is laid over `kept`."""
        import_whole("re")
        import re

        for key in given:
            if not re.fullmatch(self.key_pattern, key):
                reason = f"A metadata key on this store is {self.key_words}, and not {key!r}"
                raise InvalidArgumentError(reason)
        lowered = {key.lower() for key in given}
        if len(lowered) < len(given):
            raise InvalidArgumentError("Metadata keys must differ in more than their case")
        metadata = {key: value for key, value in kept.items() if key.lower() not in lowered}
        metadata |= {key if self.keeps_case else key.lower(): given[key] for key in given}
        if len("".join([*metadata, *metadata.values()]).encode()) > self.max_bytes:
            reason = f"The metadata on this store may have at most {self.max_bytes} bytes"
            raise InvalidArgumentError(reason)
        return metadata


class KeyRules(NamedTuple):
    """What a store of buckets accepts as a key. `forbidden` maps text to its name in an error."""

    max_bytes: int
    forbidden: dict[str, str]
    metadata: MetadataRules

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

    def check_link(self, method: str, expires: int, content_type: str | None) -> None:
        if expires > WEEK_SECONDS:
            reason = f"A link on this store lasts at most 7 days ({WEEK_SECONDS:,} seconds)"
            raise InvalidArgumentError(reason)


class Scheme(NamedTuple):
    """One backend. Its URLs begin with a bucket if it has `key_rules`, or else perhaps a host.

    `backend` is the class that sends its requests, as `module:name` within `_clients`. That needs
    `package`, which `extra` installs.
    """

    aliases: tuple[str, ...]
    backend: str = ""
    package: str = "fsspec"
    extra: str = ""
    key_rules: KeyRules | None = None
    has_host: bool = False


# Each limit on metadata is the service's own, less room for the key that tfenv may add.
_S3_KEYS = KeyRules(
    1024,
    {"?versionId=": "'?versionId=', which selects a version"},
    MetadataRules(2000, r"(?a)[-\w!#$%&'*+.^`|~]+", "a word of ASCII", keeps_case=False),
)
_GCS_KEYS = KeyRules(1024, dict.fromkeys("\n\r", "a line break"), MetadataRules(8000, ".+", "text"))


class _AzureKeyRules(KeyRules):
    """Azure counts a key's characters and not its bytes, and has rules for its segments."""

    def check(self, key: str) -> None:
        if len(key) > 1024 or key.count("/") >= 254:
            raise InvalidArgumentError("A key may have at most 1024 characters and 254 segments")
        if key.endswith(".") or "./" in key:
            raise InvalidArgumentError(
                "A name on this store cannot end in a dot, which Azure drops"
            )
        super().check(key)

    def check_link(self, method: str, expires: int, content_type: str | None) -> None:
        if expires > 100 * 52 * WEEK_SECONDS:
            raise InvalidArgumentError("A link on this store lasts less than 100 years")
        if method == "PUT" and content_type:
            raise UnimplementedError(
                "An Azure link cannot hold an upload to a content_type; leave it out, and check"
                " the type with file_info afterwards"
            )


_AZURE_KEYS = _AzureKeyRules(
    4096,
    {
        "\\": "a backslash, which Azure reads as a slash",
        "?versionid=": "'?versionid=', which selects a version",
    },
    MetadataRules(
        8000,
        r"(?ai)(?!\d|hdi_isfolder$|is_directory$)\w+",
        "ASCII letters, digits and _, with no digit first, except hdi_isfolder and is_directory",
    ),
)

SCHEMES = {
    "az": Scheme(("abfs", "abfss"), "azure:AzureStore", "adlfs", "azure", _AZURE_KEYS),
    "gs": Scheme(("gcs",), "gcs:GcsStore", "gcsfs", "gcs", _GCS_KEYS),
    "http": Scheme(("https",), "http:HttpFileSystem", "aiohttp", "http", has_host=True),
    "memory": Scheme(("ram",)),
    "s3": Scheme(("s3a",), "s3:S3Store", "s3fs", "s3", _S3_KEYS),
    "sftp": Scheme(("ssh",), "sftp:SftpFileSystem", "asyncssh", "sftp", has_host=True),
}
_FAMILY_OF_ALIAS = {alias: name for name, row in SCHEMES.items() for alias in row.aliases}


def family_of(scheme: str) -> str:
    """Return the one name under which a scheme and its aliases share a filesystem."""
    return _FAMILY_OF_ALIAS.get(scheme, scheme)


def row_of(scheme: str) -> Scheme | None:
    return SCHEMES.get(family_of(scheme))
