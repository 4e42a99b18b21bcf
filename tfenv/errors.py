"""Status errors, with the names and codes of `tf.errors`.

Each is an `OSError`, and also the built-in that a Python user would catch.
"""

from __future__ import annotations

import enum
import errno as errnos
import functools
import os
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, cast

from tfenv._interrupts import import_whole

if TYPE_CHECKING:
    import re

__all__ = [
    "AbortedError",
    "AlreadyExistsError",
    "CancelledError",
    "Code",
    "DataLossError",
    "DeadlineExceededError",
    "FailedPreconditionError",
    "InternalError",
    "InvalidArgumentError",
    "NotFoundError",
    "OpError",
    "OutOfRangeError",
    "PermissionDeniedError",
    "ResourceExhaustedError",
    "UnauthenticatedError",
    "UnavailableError",
    "UnimplementedError",
    "UnknownError",
]


class Code(enum.IntEnum):
    """The kind of a failure, numbered as in TensorFlow."""

    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


class Reply(NamedTuple):
    """What a server said in refusing a request. `code` is the service's own name for the error."""

    status: int | None = None
    code: str = ""
    retry_after_seconds: int = 0


class OpError(OSError):
    """The base of every error that tfenv raises.

    `code` is the kind of failure, `errno` the system's number or None, and `filename` the path
    or None. `message` names the cause and the path, less any password or token in a URL. A
    backend's own exception is the `__cause__`. Errors pickle.

    `undeleted_files` and `undeleted_dirs` count what a failed `delete_recursively` left.
    """

    code: ClassVar[Code] = Code.UNKNOWN
    _usual_errno: ClassVar[int | None] = None
    undeleted_files: int = 0
    undeleted_dirs: int = 0
    # These three are for whoever may repeat the call, and a pickle leaves them out.
    _reply = Reply()
    _changed_nothing = False  # The call is known to have had no effect, so no reply was lost.
    _given_up_by: object = None  # This policy has repeated the call for as long as it may.

    def __init__(
        self, message: str = "", *, errno: int | None = None, filename: str | None = None
    ) -> None:
        super().__init__()
        self.errno = self._usual_errno if errno is None else errno
        self._describe(message, filename)

    def _describe(self, reason: str, filename: str | None) -> None:
        self.strerror = reason = redact(reason)
        self.filename = filename = filename and redact(filename)
        self.message: str = reason if filename is None else f"{reason}: {filename!r}"
        self.args = (self.message,)

    def __str__(self) -> str:
        return self.message

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: value for name, value in vars(self).items() if name not in _FOR_RETRIES}
        state |= {"errno": self.errno, "strerror": self.strerror, "filename": self.filename}
        kind = type(self)
        # A private class is stored as its public base, and the built-in error that it is as well.
        module = kind.__module__
        if module.startswith("tfenv.") and "._" in f"{module}.{kind.__name__}":
            kind, *built_ins = kind.__bases__
            state |= {"_is_also": built_ins[0]} if built_ins else {}
        return kind, (self.message,), state

    def __setstate__(self, state: dict[str, Any] | None) -> None:
        if state and "_is_also" in state:
            self.__class__ = _also_a(cast(Any, type(self)), state.pop("_is_also"))
        super().__setstate__(state)


_FOR_RETRIES = ("_reply", "_changed_nothing", "_given_up_by")


def _also_a(kind: type[OpError], built_in: type[Exception]) -> type[OpError]:
    for each in kind.__subclasses__():
        if each.__bases__ == (kind, built_in) and each.__module__.startswith("tfenv."):
            return each
    return type(f"_{kind.__name__}", (kind, built_in), {"__module__": __name__})


class CancelledError(OpError):
    """The operation was cancelled."""

    code = Code.CANCELLED


class UnknownError(OpError):
    """A failure of no other kind, such as an I/O error or a loop of links.

    A conditional write also raises it if a lost reply has hidden whether the write happened.
    """

    code = Code.UNKNOWN


class InvalidArgumentError(OpError, ValueError):
    """An argument is wrong whatever the system's state, as is a bad mode or a NUL in a name."""

    code = Code.INVALID_ARGUMENT
    _usual_errno = errnos.EINVAL


class DeadlineExceededError(OpError, TimeoutError):
    """Time ran out, as when a server is silent or a lock stays held.

    A change that was under way may still have taken effect.
    """

    code = Code.DEADLINE_EXCEEDED
    _usual_errno = errnos.ETIMEDOUT


class NotFoundError(OpError, FileNotFoundError):
    """The file, directory or bucket does not exist."""

    code = Code.NOT_FOUND
    _usual_errno = errnos.ENOENT


class AlreadyExistsError(OpError, FileExistsError):
    """The name is taken, for mode `x`, `overwrite=False` or `create_dir`."""

    code = Code.ALREADY_EXISTS
    _usual_errno = errnos.EEXIST


class PermissionDeniedError(OpError, PermissionError):
    """The caller may not do this, or the filesystem is read-only."""

    code = Code.PERMISSION_DENIED
    _usual_errno = errnos.EACCES


class ResourceExhaustedError(OpError):
    """Space, quota, memory, threads or descriptors ran out."""

    code = Code.RESOURCE_EXHAUSTED


class FailedPreconditionError(OpError):
    """The system is in the wrong state for the call.

    The file may be closed, the entry of the wrong kind, or the directory not empty. For `EISDIR` it
    is also an `IsADirectoryError`, and for `ENOTDIR` a `NotADirectoryError`.
    """

    code = Code.FAILED_PRECONDITION


class AbortedError(OpError):
    """Someone else's change got in the way. Starting again may succeed."""

    code = Code.ABORTED


class OutOfRangeError(OpError):
    """An offset or a size is past the limit."""

    code = Code.OUT_OF_RANGE


class UnimplementedError(OpError):
    """This backend or platform cannot do that.

    Examples are an unknown scheme, a rename across filesystems, and a backend without locks or
    versions.
    """

    code = Code.UNIMPLEMENTED


class InternalError(OpError):
    """An invariant of a backend is broken."""

    code = Code.INTERNAL


class UnavailableError(OpError):
    """The server cannot be reached or is overloaded. Trying later may succeed."""

    code = Code.UNAVAILABLE


class DataLossError(OpError):
    """Data is corrupt or cut short."""

    code = Code.DATA_LOSS


class UnauthenticatedError(OpError):
    """Credentials are missing or wrong, or the server's identity cannot be checked."""

    code = Code.UNAUTHENTICATED


class _IsADirectoryError(FailedPreconditionError, IsADirectoryError):
    pass


class _NotADirectoryError(FailedPreconditionError, NotADirectoryError):
    pass


_ERRNO_NAMES: dict[type[OpError], str] = {
    CancelledError: "ECANCELED",
    InvalidArgumentError: "EINVAL ENAMETOOLONG E2BIG EDESTADDRREQ EDOM EFAULT EILSEQ ENOPROTOOPT"
    " ENOSTR ENOTSOCK ENOTTY EPROTOTYPE ESPIPE",
    DeadlineExceededError: "ETIME ETIMEDOUT",
    NotFoundError: "ENOENT ENODEV ENXIO ESRCH",
    AlreadyExistsError: "EEXIST EADDRNOTAVAIL EALREADY",
    PermissionDeniedError: "EACCES EPERM EROFS",
    ResourceExhaustedError: "ENOSPC EDQUOT EMFILE ENFILE EMLINK ENOBUFS ENODATA ENOMEM ENOSR"
    " EUSERS",
    FailedPreconditionError: "ENOTEMPTY EBADF EBUSY EADDRINUSE ECHILD EISCONN ENOTBLK ENOTCONN"
    " EPIPE ESHUTDOWN ETXTBSY",
    _IsADirectoryError: "EISDIR",
    _NotADirectoryError: "ENOTDIR",
    AbortedError: "EDEADLK ESTALE",
    OutOfRangeError: "EFBIG EOVERFLOW ERANGE",
    UnimplementedError: "EXDEV ENOSYS EOPNOTSUPP ENOTSUP EAFNOSUPPORT EPFNOSUPPORT EPROTONOSUPPORT"
    " ESOCKTNOSUPPORT",
    UnavailableError: "EAGAIN EINTR ECONNABORTED ECONNREFUSED ECONNRESET EHOSTDOWN EHOSTUNREACH"
    " ENETDOWN ENETRESET ENETUNREACH ENOLCK ENOLINK ENONET",
}
_CLASS_OF_ERRNO: dict[int | None, type[OpError]] = {
    getattr(errnos, name): kind
    for kind, names in _ERRNO_NAMES.items()
    for name in names.split()
    if hasattr(errnos, name)
}
# Backends often raise these with a path for a message, and no errno.
_ERRNO_OF_BUILTIN: dict[type[OSError], int] = {
    FileNotFoundError: errnos.ENOENT,
    FileExistsError: errnos.EEXIST,
    PermissionError: errnos.EACCES,
    IsADirectoryError: errnos.EISDIR,
    NotADirectoryError: errnos.ENOTDIR,
    TimeoutError: errnos.ETIMEDOUT,
    ConnectionError: errnos.ECONNRESET,
}


def from_errno(number: int, path: str | None = None, message: str | None = None) -> OpError:
    """Build the error that an errno stands for."""
    kind = _CLASS_OF_ERRNO.get(number, UnknownError)
    return kind(message or os.strerror(number), errno=number, filename=path)


def from_os_error(error: OSError, path: str | None = None) -> OpError:
    """Translate a built-in error. Raise the result `from error`."""
    if isinstance(error.errno, int):
        return from_errno(error.errno, path, error.strerror and str(error.strerror))
    for builtin, number in _ERRNO_OF_BUILTIN.items():
        if isinstance(error, builtin):
            return from_errno(number, path)
    return UnknownError(str(error) or type(error).__name__, filename=path)


def about(error: OpError, path: str) -> OpError:
    """Make `error` name the caller's `path`, in place of a key or a temporary file."""
    error._describe(error.strerror or "", path)
    return error


class naming:
    """Makes any error in a `with` block name `path`. As a class, it is quicker than a generator."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, OpError):
            about(error, self._path)


def redact(text: str) -> str:
    """Hide the credentials of every URL in `text`, the query of web addresses, and Azure's keys."""
    if "://" not in text:
        return text
    credentials, tail = _secret_patterns()
    text = credentials.sub(lambda found: found[1] or "://***@", text)
    return tail.sub(lambda found: (found[1] or found[2]) + "***", text)


@functools.cache
def _secret_patterns() -> tuple[re.Pattern[str], re.Pattern[str]]:
    import_whole("re")
    import re  # It is slow to import, and only URLs need it.

    # In Azure's URLs, what stands before the @ is a container.
    container = (
        r"(?i:\b(?:az|abfss?))://[-$a-z0-9]{1,63}@(?![^/\s]*@)"
        r"|(?i:(?<!http)(?<!https))://[-$a-z0-9]{1,63}@(?=[a-z0-9]+\.(?:dfs|blob)\.)(?![^/\s]*@)"
    )
    return (
        # The last alternative finds a password with a slash, and spares a port number.
        re.compile(rf"({container})|://(?:[^/\s]*|[^/:@\s]*:(?!\d*/)[^@]{{1,256}})@"),
        # Text that begins with an address is a whole path, which may hold spaces and quotes.
        re.compile(
            r"(?is)(\Ahttps?://[^?]*\?).+|(https?://[^\s?]{0,4096}\?|[?&]sig=|\bAccountKey=)[^\s'\"]+"
        ),
    )
