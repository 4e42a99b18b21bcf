"""What the endpoint answers: replies, their XML, and the errors of S3."""

from __future__ import annotations

import datetime
import email.utils
import errno
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tfenv import errors
from tfenv.errors import OpError
from tfenv.testing._disk.faults import LOST_REPLY

# Each element is a name with its content: text, a number, a truth value or more elements. One
# whose content is None is left out.
Elements = Iterable[tuple[str, object]]

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_NOT_PLAIN_TEXT = re.compile("[\0-\x1f&<>\ufffe\uffff]")
_CODES_OF_STATUS = {
    403: "AccessDenied",
    404: "NoSuchBucket NoSuchKey NoSuchUpload",
    408: "RequestTimeout",
    409: "BucketAlreadyOwnedByYou BucketNotEmpty",
    412: "PreconditionFailed",
    416: "InvalidPartNumber InvalidRange",
    500: "InternalError",
    501: "NotImplemented",
    503: "SlowDown",
    504: "GatewayTimeout",
    507: "InsufficientStorage",
}
_STATUS_OF_CODE = {code: n for n, codes in _CODES_OF_STATUS.items() for code in codes.split()}
_CODE_OF_ERROR: dict[type[OpError], str] = {
    errors.AbortedError: "PreconditionFailed",
    errors.AlreadyExistsError: "PreconditionFailed",
    errors.DeadlineExceededError: "GatewayTimeout",
    errors.InvalidArgumentError: "InvalidArgument",
    errors.NotFoundError: "NoSuchKey",
    errors.OutOfRangeError: "EntityTooLarge",
    errors.PermissionDeniedError: "AccessDenied",
    errors.ResourceExhaustedError: "InsufficientStorage",
    errors.UnavailableError: "SlowDown",
    errors.UnimplementedError: "NotImplemented",
}
_BROKEN_CONNECTION = (
    *(errno.ECONNABORTED, errno.ECONNREFUSED, errno.ECONNRESET, errno.EPIPE),
    *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETRESET, errno.ENETUNREACH),
)


class Reply(NamedTuple):
    status: int = 200
    headers: Mapping[str, str] = {}
    body: bytes = b""


class Refusal(Exception):
    """An error under S3's name for it, whose status is 400 unless the table has another."""

    def __init__(self, code: str, message: str, status: int | None = None) -> None:
        super().__init__(f"{code}: {message}")
        self.code, self.message = code, message
        self.status = status or _STATUS_OF_CODE.get(code, 400)

    def elements(self) -> Elements:
        return [("Code", self.code), ("Message", self.message)]

    def reply(self) -> Reply:
        return _document(self.status, f"<Error>{_content(self.elements())}</Error>", {})


def not_implemented(what: str) -> Refusal:
    return Refusal("NotImplemented", f"tfenv's fake does not implement {what}")


def refusal_for(error: OpError) -> Refusal | None:
    """Return the nearest reply to an error of the store, or None if the connection must drop."""
    if error._reply is LOST_REPLY or error.errno in _BROKEN_CONNECTION:
        return None
    code = "SlowDown" if error.errno == errno.EBUSY else _CODE_OF_ERROR.get(type(error))
    return Refusal(code or "InternalError", error.message)


def xml(root: str, elements: Elements, headers: Mapping[str, str] = {}) -> Reply:
    opening = f'<{root} xmlns="http://s3.amazonaws.com/doc/2006-03-01/">'
    return _document(200, f"{opening}{_content(elements)}</{root}>", headers)


def _document(status: int, text: str, headers: Mapping[str, str]) -> Reply:
    body = f'<?xml version="1.0" encoding="UTF-8"?>\n{text}'.encode(errors="replace")
    return Reply(status, {"Content-Type": "application/xml", **headers}, body)


def _content(value: object) -> str:
    if isinstance(value, str):
        return _NOT_PLAIN_TEXT.sub(lambda found: f"&#{ord(found[0])};", value)
    if isinstance(value, Iterable):
        return "".join(f"<{n}>{_content(each)}</{n}>" for n, each in value if each is not None)
    return str(value).lower()


def _moment(nanos: int) -> datetime.datetime:
    return _EPOCH + datetime.timedelta(seconds=nanos // 10**9)


def xml_time(nanos: int) -> str:
    return _moment(nanos).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def http_time(nanos: int) -> str:
    return email.utils.format_datetime(_moment(nanos), usegmt=True)
