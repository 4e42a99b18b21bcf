"""What Azure's errors mean."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Mapping
from xml.etree import ElementTree

from azure.core import exceptions as sdk

from tfenv import errors
from tfenv.errors import OpError
from tfenv.fs._clients.azure.accounts import Account
from tfenv.fs._clients.client import from_status
from tfenv.fs._clients.requests import translate_aiohttp

# These codes mean something other than the HTTP status that comes with them.
_STATUS_OF_CODE = {
    "BlockCountExceedsLimit": 413,
    "BlockListTooLong": 413,
    "ContainerBeingDeleted": 404,
    "InvalidBlockList": 409,
    "PendingCopyOperation": 503,
    "PublicAccessNotPermitted": 403,
}
_ERRNO_OF_CODE = {"DirectoryIsNotEmpty": errno.ENOTEMPTY, "PathConflict": errno.ENOTDIR}
_NAME_IS_TAKEN = ("BlobAlreadyExists", "PathAlreadyExists", "TargetConditionNotMet")
# Any other 409 or 412 is about a lasting state, such as a lease, a snapshot or the archive tier.
_RACES = ("", "ConditionNotMet", "InvalidBlockList", "SourceConditionNotMet", *_NAME_IS_TAKEN)


def from_reply(account: Account, status: int, headers: Mapping[str, str], body: bytes) -> OpError:
    code, words = headers.get("x-ms-error-code", ""), ""
    with contextlib.suppress(ElementTree.ParseError):
        root = ElementTree.fromstring(body)
        # The other lines and elements may quote a signature.
        code, words = code or root.findtext("Code", ""), root.findtext("Message", "").split("\n")[0]
    status = _STATUS_OF_CODE.get(code, status)
    if status in (401, 403) and account.sas_has_expired():
        status, words = 401, "The SAS token has expired"
    elif status == 401 or code == "AuthenticationFailed":
        # A SAS gets this answer for whatever is outside its scope, and an anonymous client for
        # whatever is not public. Both may still be allowed the work itself.
        status = 401 if account.has_identity else 403
    detail = ": ".join(filter(None, [code, words]))
    error = from_status(status, detail, retry_after=headers.get("Retry-After"))
    if code in _ERRNO_OF_CODE:
        error = errors.from_errno(_ERRNO_OF_CODE[code])
    elif status in (409, 412) and code not in _RACES:
        error = errors.FailedPreconditionError(error.message)
    error._reply = error._reply._replace(code=code)
    return error


def classify(error: Exception) -> OpError:
    if not isinstance(error, sdk.AzureError):
        return translate_aiohttp(error)
    # The SDK only signs requests and fetches tokens, and it wraps whatever went wrong in that.
    reason = " ".join(f"Azure's credentials failed: {error}".split())
    cause: BaseException | None = error
    while cause is not None:
        status = getattr(cause, "status_code", None) or 0
        is_lost = isinstance(cause, sdk.ServiceRequestError | sdk.ServiceResponseError)
        if is_lost or status in (408, 429) or status >= 500:
            return errors.UnavailableError(reason)
        cause = cause.__cause__
    return errors.UnauthenticatedError(reason)
