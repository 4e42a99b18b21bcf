"""What `Env.open` takes and returns, for type checkers. Nothing imports this at run time."""

from collections.abc import Mapping
from typing import IO, AnyStr, Literal, Self, TypedDict

TextMode = Literal[
    "r", "w", "a", "x", "rt", "wt", "at", "xt", "r+", "w+", "a+", "x+",
    "r+t", "w+t", "a+t", "x+t", "rt+", "wt+", "at+", "xt+",
]  # fmt: skip
BinaryMode = Literal[
    "rb", "wb", "ab", "xb", "r+b", "w+b", "a+b", "x+b", "rb+", "wb+", "ab+", "xb+",
]  # fmt: skip


class OpenOptions(TypedDict, total=False):
    encoding: str
    errors: str | None
    newline: str | None
    buffering: int
    atomic: bool
    content_type: str | None
    metadata: Mapping[str, str] | None
    headers: Mapping[str, str] | None


class Stream(IO[AnyStr]):
    """What `Env.open` returns: a standard `io` object. Only a writer has `sync` and `abort`."""

    def sync(self) -> None:
        """Flush, and make what was written durable, as `WritableFile.sync` does."""

    def abort(self) -> None:
        """Release the file and publish nothing more, as `WritableFile.abort` does."""

    def __enter__(self) -> Self:
        return self
