"""The HTTP session under botocore, which lets tfenv see each body move."""

from __future__ import annotations

import io
from typing import Any

from aiobotocore.httpsession import AIOHTTPSession

from tfenv.fs._clients.activity import Body, current_activity, new_socket

# Asking whether to send a body costs a round trip, which only a large one is worth, and not a
# part, whose upload has been accepted already.
LARGEST_UNANNOUNCED_BODY = 1 << 20


class ViewFile(io.RawIOBase):
    """Gives botocore, which wants a file to hash, slices of a view in place of copies."""

    def __init__(self, view: memoryview) -> None:
        self.view = view
        self._position = 0

    def read(self, size: int | None = -1, /) -> Any:
        piece = self.view[self._position :][: None if size is None or size < 0 else size]
        self._position += len(piece)
        return piece

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self._position = offset + (0, self._position, len(self.view))[whence]
        return self._position

    def seekable(self) -> bool:
        return True


class WatchedSession(AIOHTTPSession):  # type: ignore[misc]
    def __init__(self, *args: Any, connector_args: Any = None, **kwargs: Any) -> None:
        connector_args = {"socket_factory": new_socket, **(connector_args or {})}
        super().__init__(*args, connector_args=connector_args, **kwargs)

    async def send(self, request: Any) -> Any:
        content = original = request.body
        activity = current_activity.get(None)
        if isinstance(content, io.BytesIO):
            content = content.getvalue()
        elif isinstance(content, ViewFile):
            content = content.view
        if activity and (isinstance(content, bytes | memoryview) or hasattr(content, "__aiter__")):
            request.body = Body(content, activity)
        headers = request.headers
        length = headers.get("X-Amz-Decoded-Content-Length") or headers.get("Content-Length", 0)
        if int(length) <= LARGEST_UNANNOUNCED_BODY or "partNumber=" in request.url:
            headers.pop("Expect", None)  # No signature covers this header.
        try:
            return await super().send(request)
        finally:
            request.body = original  # botocore rewinds it to follow a redirect to another region.
