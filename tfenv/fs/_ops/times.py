"""What a file's time can tell, and how an object keeps the time of the file that it came from."""

from __future__ import annotations

import re
from collections.abc import Mapping
from datetime import UTC, datetime

from tfenv.clock import NANOS_PER_SECOND

# rclone keeps a time under this key too: as seconds on S3, and as RFC 3339 on GCS and Azure.
TIME_KEY = "mtime"
_STORED = re.compile(r"(?a)(-?\d{1,11}|\d{4}-[-\d]{5}T[:\d]{8})(?:\.(\d+))?(Z|[-+]\d\d:\d\d)?")
_COARSEST_STEP_NANOS = 2 * NANOS_PER_SECOND  # FAT keeps even seconds.


def whole_seconds(nanos: int) -> int:
    return nanos - nanos % NANOS_PER_SECOND


def is_settled(mtime_nsec: int | None, now_nanos: int) -> bool:
    """Say whether any later change is sure to give the file another time."""
    if mtime_nsec is None:
        return False
    return now_nanos > mtime_nsec + (0 if mtime_nsec % NANOS_PER_SECOND else _COARSEST_STEP_NANOS)


def stored_time(metadata: Mapping[str, str]) -> int | None:
    """Return the time that an object's metadata holds, if any."""
    # Azure keeps the case of a key, and rclone's begins with a capital there.
    text = metadata.get(TIME_KEY) or metadata.get(TIME_KEY.title())
    if not (text and (found := _STORED.fullmatch(text))):
        return None
    whole, fraction = found[1], int((found[2] or "")[:9].ljust(9, "0"))
    if "T" not in whole:
        return int(whole) * NANOS_PER_SECOND + (-fraction if whole[0] == "-" else fraction)
    try:
        seconds = datetime.fromisoformat(whole + (found[3] or "Z")).timestamp()
    except ValueError:
        return None
    return int(seconds) * NANOS_PER_SECOND + fraction


def time_as_text(nanos: int, family: str) -> str:
    if family in ("gs", "az"):
        seconds, fraction = divmod(nanos, NANOS_PER_SECOND)
        return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S}.{fraction:09}Z"
    seconds, fraction = divmod(abs(nanos), NANOS_PER_SECOND)
    return f"{'-' * (nanos < 0)}{seconds}.{fraction:09}"


def without_time(metadata: Mapping[str, str]) -> Mapping[str, str]:
    """Return what an edit keeps of an object's metadata, since its stored time is then untrue."""
    if stored_time(metadata) is None:
        return metadata
    return {key: value for key, value in metadata.items() if key.lower() != TIME_KEY}
