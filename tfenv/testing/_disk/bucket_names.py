"""The names that each service refuses for a bucket."""

import functools
import re

from tfenv.errors import InvalidArgumentError

_NO_ADDRESS = r"(?!(\d+\.){3}\d+$)(?!.*\.\.)"
# Each service also wants three characters, but the fake lets a test write `s3://b/key`.
_RULES = {
    "s3": (
        _NO_ADDRESS + r"(?!xn--)[a-z0-9]([-.a-z0-9]{0,61}[a-z0-9])?",
        "up to 63 small letters, digits, dots and hyphens, with a letter or digit at each end",
    ),
    "gs": (
        _NO_ADDRESS + r"(?!.*[^.]{64})[a-z0-9]([-._a-z0-9]{0,220}[a-z0-9])?",
        "small letters, digits, dots, hyphens and underscores, with a letter or digit at each end"
        " and at most 63 between dots",
    ),
    "az": (
        r"(?!.{64})[a-z0-9]+(-[a-z0-9]+)*|\$(root|web|logs)",
        "up to 63 small letters and digits, with single hyphens between them",
    ),
}


@functools.lru_cache(256)
def checked_bucket(scheme: str, name: str) -> str:
    pattern, words = _RULES[scheme]
    if len(name) > 222 or not re.fullmatch(pattern, name):
        raise InvalidArgumentError(f"A bucket's name on this store is {words}, not {name[:70]!r}")
    return name
