"""Asking a server about paths, and filling in what it leaves out."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import asyncssh
from asyncssh import FILEXFER_TYPE_UNKNOWN, SFTPAttrs

from tfenv.errors import OpError, UnknownError
from tfenv.fs._clients.sftp.session import Link
from tfenv.fs._log import logged_request
from tfenv.fs._retrier import TRANSIENT

DIRECTORY, REGULAR = asyncssh.FILEXFER_TYPE_DIRECTORY, asyncssh.FILEXFER_TYPE_REGULAR
LINK = asyncssh.FILEXFER_TYPE_SYMLINK


@contextlib.contextmanager
def unless_refused() -> Iterator[None]:
    """Leave the block if the server refuses a request. A lost connection is still raised."""
    try:
        yield
    except OpError as error:
        if isinstance(error, TRANSIENT):
            raise


class Remote(NamedTuple):
    """A path on a connected server, and the URL that the log shows for it."""

    link: Link
    url: str
    path: bytes

    @staticmethod
    async def at(link: Link, url: str, path: bytes) -> Remote:
        """Take `/~` for the folder in which the session began, unless something has that name."""
        if path.split(b"/")[1] == b"~":
            if link.has_tilde is None:
                with unless_refused():
                    link.has_tilde = await Remote(link, url, b"/~").ask("lstat") is not None
                link.has_tilde = bool(link.has_tilde)
            path = path if link.has_tilde else b"." + path[2:]
        return Remote(link, url, path)

    async def ask(self, request: str, *arguments: object) -> Any:
        with logged_request(request.upper(), self.url):
            return await self.link.hear(getattr(self.link.sftp, request), self.path, *arguments)

    async def stat(self) -> SFTPAttrs:
        return await self.with_type(await self.ask("stat"))

    async def lstat(self) -> SFTPAttrs:
        return await self.with_type(await self.ask("lstat"), may_be_link=True)

    async def with_type(self, found: SFTPAttrs, *, may_be_link: bool = False) -> SFTPAttrs:
        """If a server sends no file type, see what it will do with the path."""
        if found.type == FILEXFER_TYPE_UNKNOWN:
            found.type = REGULAR
            with unless_refused():
                if may_be_link and await self.ask("readlink"):
                    found.type = LINK
                    return found
            with unless_refused():
                await self._names(at_most=1)
                found.type = DIRECTORY
        return found

    async def entries(self) -> dict[str, SFTPAttrs]:
        """Return each name in a directory, with the attributes of the entry itself."""
        found = {}
        for each in await self._names():
            if b"/" in each.filename or not each.filename:  # It would lead outside the directory.
                raise UnknownError(f"The server listed the name {each.filename!r}")
            if each.filename not in (b".", b".."):
                child = self._replace(path=self.path + b"/" + each.filename)
                name = each.filename.decode(errors="surrogateescape")
                found[name] = await child.with_type(each.attrs, may_be_link=True)
        return found

    async def _names(self, at_most: int | None = None) -> list[Any]:
        names: list[Any] = []
        scan: Any = self.link.sftp.scandir(self.path)
        with logged_request("READDIR", self.url):
            async with contextlib.aclosing(scan):
                while len(names) != at_most and (name := await self.link.hear(anext, scan, None)):
                    names.append(name)
        return names
