"""An Env's `storage_options`: those of each scheme, and those of single buckets laid over them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tfenv.errors import InvalidArgumentError, redact
from tfenv.fs._schemes import SCHEMES, family_of

Options = Mapping[str, Any]
StorageOptions = Mapping[str, Options]

# Every backend takes these, even one that is registered under a scheme of the user's own.
OWN_OPTIONS = frozenset({"deadline", "check_conflicts"})
# The options of one group together say who calls, or where, so one of them replaces them all.
# Otherwise a bucket's key would be sent with the scheme's token, or lose to its `anon`.
_GROUPS = {
    "s3": [
        {"key", "secret", "token", "username", "password", "profile", "anon", "session"}
        | {"aws_access_key_id", "aws_secret_access_key", "aws_session_token"},
        {"endpoint_url"},
    ],
    "az": [
        {"connection_string", "account_key", "sas_token", "credential", "anon"}
        | {"tenant_id", "client_id", "client_secret"},
        {"connection_string", "account_name", "account_host"},
    ],
}


def checked(storage_options: StorageOptions) -> StorageOptions:
    """Check a caller's options, and copy them under keys such as `s3` and `s3://bucket`."""
    if not isinstance(storage_options, Mapping) or not all(
        isinstance(key, str) and isinstance(options, Mapping)
        for key, options in storage_options.items()
    ):
        raise InvalidArgumentError(
            "storage_options must map each scheme to its options, as in {'s3': {'anon': True}}"
        )
    found: dict[str, Options] = {}
    for given, options in storage_options.items():
        key = _key_for(given, options)
        if found.setdefault(key, dict(options)) != options:
            raise InvalidArgumentError(f"storage_options has two entries for {key!r}, which differ")
    return found


def _key_for(given: str, options: Options) -> str:
    scheme, _, rest = given.partition("://")
    family, bucket = family_of(scheme.lower()), rest.removesuffix("/")
    if family not in SCHEMES and (bucket or not options or options.keys() - OWN_OPTIONS):
        raise InvalidArgumentError(
            f"storage_options names the scheme {scheme!r}, but only these have options:"
            f" {', '.join(SCHEMES)}. Give a filesystem that you register its options yourself"
        )
    if bucket and (SCHEMES[family].key_rules is None or "/" in bucket):
        raise InvalidArgumentError(
            "A key of storage_options is a scheme, or a whole bucket on S3, GCS or Azure, as in"
            f" 's3://bucket', and not {redact(given)!r}"
        )
    return f"{family}://{bucket_key(bucket)}" if bucket else family


def bucket_key(text: str) -> str:
    """Spell the first part of a URL in one way. Azure's may add an account's host to its name."""
    bucket, at, host = text.partition("@")
    return bucket + at + host.partition(".")[0].lower()


def buckets_of(storage_options: StorageOptions, family: str) -> dict[str, Options]:
    """Return what was given for single buckets of a scheme, by `bucket_key`."""
    prefix = f"{family}://"
    return {k.removeprefix(prefix): v for k, v in storage_options.items() if k.startswith(prefix)}


def key_among(buckets: Mapping[str, object], name: str) -> str:
    """Return the key of the bucket that a name is in, or "" if that has no entry of its own."""
    key = name.partition("/")[0]
    if "@" in key and (key := bucket_key(key)) not in buckets:
        key = key.partition("@")[0]
    return key if key in buckets else ""


def by_bucket(family: str, options: Options, buckets: StorageOptions) -> dict[str, Options]:
    """Return all the options of each bucket that has any, and under "" those of the rest."""
    found = {"": options}
    for key, own in buckets.items():
        named = {"account_name": key.partition("@")[2]} if "@" in key else {}
        found[key] = laid_over(family, options, {**named, **own})
    return found


def laid_over(family: str, below: Options, above: Options) -> dict[str, Any]:
    """Combine two sets of options. Those named like `client_kwargs` are combined in their turn."""
    given = {**above, **(above.get("client_kwargs") or {})}
    if given.get("account_name") == azure_account(below):
        del given["account_name"]  # This leads nowhere else.
    groups = [group for group in _GROUPS.get(family, ()) if any(map(given.get, group))]

    def kept(options: Options | None) -> dict[str, Any]:
        return {k: v for k, v in (options or {}).items() if not any(k in each for each in groups)}

    combined = {**kept(below), **above}
    for name in [name for name in below if name.endswith("_kwargs")]:
        combined[name] = {**kept(below[name]), **(above.get(name) or {})}
    return combined


def azure_account(options: Options) -> str:
    """Return the account that a URL means if it names none."""
    settings = (part.partition("=") for part in (options.get("connection_string") or "").split(";"))
    named = [value for key, _, value in settings if key.lower() == "accountname"]
    return str(named[0] if named else options.get("account_name") or "").lower()
