"""The checksums that a request may state for its body."""

from __future__ import annotations

import base64
import functools
import hashlib
import zlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tfenv.testing._s3.replies import Refusal, not_implemented

_PREFIX = "x-amz-checksum-"
_SETTINGS = ("algorithm", "mode", "type")
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_BLOCK_BYTES = 1 << 16


class Checksum(NamedTuple):
    """`algorithm` is in lower case. A `value` that ends in a count is of its parts' checksums."""

    algorithm: str
    value: str

    @property
    def kind(self) -> str:
        return "COMPOSITE" if "-" in self.value else "FULL_OBJECT"

    def header(self) -> dict[str, str]:
        return {_PREFIX + self.algorithm: self.value}

    def element(self) -> tuple[str, str]:
        return f"Checksum{self.algorithm.upper()}", self.value


def md5(data: bytes) -> bytes:
    return hashlib.md5(data, usedforsecurity=False).digest()


def _crc(polynomial: int, data: bytes) -> bytes:
    """Work out a reflected CRC that Python lacks, on long integers, which are far quicker than
    a loop over bytes. The bits of an integer are the coefficients of a polynomial."""
    width = polynomial.bit_length() - 1
    remainder = ones = (1 << width) - 1
    for start in range(0, len(data), _BLOCK_BYTES):
        block = data[start : start + _BLOCK_BYTES].translate(_MIRRORED)
        remainder = _remainder(
            remainder << 8 * len(block) ^ int.from_bytes(block) << width, polynomial
        )
    return (remainder ^ ones).to_bytes(width // 8, "little").translate(_MIRRORED)


def _remainder(value: int, polynomial: int) -> int:
    width = polynomial.bit_length()
    while (length := value.bit_length()) > 4 * width:
        # The upper part is folded onto the lower, as its product with what its place is worth.
        place = 1 << (length - width).bit_length() - 1
        upper, value = value >> place, value & (1 << place) - 1
        for power in _powers_in_remainder(place, polynomial):
            value ^= upper << power
    while (length := value.bit_length()) >= width:
        value ^= polynomial << length - width
    return value


@functools.cache
def _powers_in_remainder(place: int, polynomial: int) -> list[int]:
    """Return the powers that are left of x**place, where `place` is a power of two."""
    if place == 1:
        return [1]
    square = sum(1 << 2 * power for power in _powers_in_remainder(place // 2, polynomial))
    left = _remainder(square, polynomial)
    return [power for power in range(left.bit_length()) if left >> power & 1]


_DIGESTS: dict[str, Callable[[bytes], bytes]] = {
    "crc32": lambda data: zlib.crc32(data).to_bytes(4),
    "crc32c": functools.partial(_crc, 0x1_1EDC6F41),
    "crc64nvme": functools.partial(_crc, 0x1_AD93D23594C93659),
    "md5": md5,
    "sha1": lambda data: hashlib.sha1(data, usedforsecurity=False).digest(),
    "sha256": lambda data: hashlib.sha256(data).digest(),
    "sha512": lambda data: hashlib.sha512(data).digest(),
}


def known(algorithm: str) -> str:
    if algorithm.lower() not in _DIGESTS:
        raise not_implemented(f"the checksum {algorithm!r}")
    return algorithm.lower()


def checksum_of(algorithm: str, data: bytes) -> Checksum:
    return Checksum(algorithm, base64.b64encode(_DIGESTS[algorithm](data)).decode())


def of_parts(algorithm: str, parts: list[bytes]) -> Checksum:
    joined = checksum_of(algorithm, b"".join(map(_DIGESTS[algorithm], parts)))
    return Checksum(algorithm, f"{joined.value}-{len(parts)}")


def stated(headers: Mapping[str, str]) -> Checksum | None:
    if (trailer := headers.get("x-amz-trailer", "").lower()) and trailer not in headers:
        raise Refusal("MalformedTrailerError", f"The trailer {trailer!r} never came")
    names = [name.removeprefix(_PREFIX) for name in headers if name.startswith(_PREFIX)]
    found = [Checksum(known(n), headers[_PREFIX + n]) for n in names if n not in _SETTINGS]
    if len(found) > 1:
        raise Refusal("InvalidRequest", "A request may state only one checksum")
    return found[0] if found else None


def compare(wanted: Checksum | None, data: bytes) -> None:
    if wanted and wanted != checksum_of(wanted.algorithm, data):
        raise Refusal("BadDigest", f"The {wanted.algorithm.upper()} does not match the content")


def check_body(headers: Mapping[str, str], body: bytes) -> None:
    """Check the two digests that any request may have."""
    if "content-md5" in headers:
        if len(headers["content-md5"]) != 24:
            raise Refusal("InvalidDigest", "Content-MD5 is not a digest in base64")
        compare(Checksum("md5", headers["content-md5"]), body)
    # No signature is checked, so its digest matters only if no other covers the body.
    signed = "" if stated(headers) else headers.get("x-amz-content-sha256", "")
    if len(signed) == 64 and signed.lower() != hashlib.sha256(body).hexdigest():
        raise Refusal("XAmzContentSHA256Mismatch", "The signed SHA256 does not match the content")
