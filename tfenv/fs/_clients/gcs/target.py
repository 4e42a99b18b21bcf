"""The object that an upload or a copy is to publish, and whether it did.

Credentials that may create objects but not read them cannot see the token that marks a write as
their own. If the checks before a write reveal such credentials, the write goes through an upload
session, which reports its own outcome. Otherwise a repeat that is refused after a lost reply is an
`UnknownError`.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from tfenv.errors import AbortedError, NotFoundError, OpError, PermissionDeniedError, UnknownError
from tfenv.fs._clients.gcs.calls import Call, Reply, client_of, path_of
from tfenv.fs._clients.gcs.resources import parsed, resource_for
from tfenv.fs._clients.requests import Request, Requests
from tfenv.fs._objects.store import Attributes, Condition, Expect, Object, conflict
from tfenv.fs._write_options import TOKEN_KEY

_PRECONDITION_FAILED = 412


def head_call(name: str) -> Call:
    return Call("objects.get", name, "GET", "/storage/v1" + path_of(name))


class Target:
    """A write's destination. `generation` is its condition, as `ifGenerationMatch` takes it."""

    def __init__(
        self, requests: Requests, name: str, condition: Condition, attributes: Attributes
    ) -> None:
        self._requests = requests
        self._condition = condition
        self.name = name
        self.resource, self.encryption_key = resource_for(name, attributes)
        self.generation: str | None = None
        self._token = os.urandom(12).hex()
        if condition is not Expect.ANYTHING:
            self.generation = str(condition.version) if isinstance(condition, Object) else "0"
            self.resource.setdefault("metadata", {})[TOKEN_KEY] = self._token
        # A client that may not read the token learns of a lost reply only from an upload's session.
        self.needs_session = bool(self.generation) and name in client_of(requests).unreadable

    @contextlib.contextmanager
    def before_publishing(self) -> Iterator[None]:
        """Raise `conflict` if a request that publishes nothing finds the condition broken."""
        try:
            yield
        except AbortedError as error:
            if self._is_conflict(error):
                raise conflict(self._condition) from error
            raise

    def outcome(
        self, request: Request[Reply], if_own: Callable[[dict[str, Any]], dict[str, Any]] = dict
    ) -> dict[str, Any]:
        """Return the reply to a request that may publish the object, or raise `conflict`.

        A repeat is refused if an earlier attempt has landed. The reply is then made by `if_own`
        from the object's description.
        """
        try:
            return parsed(request.result().content)
        except (AbortedError, NotFoundError, PermissionDeniedError) as error:
            item = self._current() if self.generation else None
            if item and (item.get("metadata") or {}).get(TOKEN_KEY) == self._token:
                return if_own(item)
            is_conflict = self._is_conflict(error)
            if request.may_have_landed and (item is None or not is_conflict):
                raise UnknownError(
                    "The outcome is unknown: the reply to this write was lost, and its repeat was"
                    f" refused: {error.strerror}"
                ) from error
            if is_conflict:
                raise conflict(self._condition, may_have_landed=request.may_have_landed) from error
            raise

    def _is_conflict(self, error: OpError) -> bool:
        return self.generation is not None and error._reply.status == _PRECONDITION_FAILED

    def _current(self) -> dict[str, Any] | None:
        try:
            return parsed(self._requests.run(head_call(self.name).send).content)
        except (NotFoundError, PermissionDeniedError):
            return None
